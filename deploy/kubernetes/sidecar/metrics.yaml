apiVersion: v1
kind: Service
metadata:
  name: triton
  labels: {app.kubernetes.io/name: triton}
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: triton-gateway}
  ports:
    - {name: metrics, port: 8002}
