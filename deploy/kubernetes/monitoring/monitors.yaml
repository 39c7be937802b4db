# Written by `make render-deploy` from deploy/chart. Do not edit.
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  labels:
    app.kubernetes.io/name: triton
  name: triton
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: triton
  jobLabel: app.kubernetes.io/name # the alerts expect the job `triton-gateway`
  endpoints:
    - {port: metrics, interval: 15s}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  labels:
    app.kubernetes.io/name: triton-gateway
  name: triton-gateway
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: triton-gateway
  jobLabel: app.kubernetes.io/name # the alerts expect the job `triton-gateway`
  endpoints:
    - {port: metrics, interval: 15s}
