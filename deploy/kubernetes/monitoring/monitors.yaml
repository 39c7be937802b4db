apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: triton-gateway
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: triton-gateway}
  jobLabel: app.kubernetes.io/name # the alerts expect the job `triton-gateway`
  endpoints:
    - {port: metrics, interval: 15s}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: triton
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: triton}
  endpoints:
    - {port: metrics, interval: 15s}
