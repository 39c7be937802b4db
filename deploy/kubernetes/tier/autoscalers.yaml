# A queue in the gateways calls for more Tritons, not for more gateways.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: triton
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: triton}
  minReplicas: 2
  maxReplicas: 8
  metrics:
    - type: External
      external:
        metric: {name: gateway_queued_requests}
        target: {type: AverageValue, averageValue: "4"}
  behavior:
    # The queue is empty even when there are only just enough pods, so scale down slowly.
    scaleDown:
      stabilizationWindowSeconds: 600
      policies: [{type: Pods, value: 1, periodSeconds: 300}]
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: triton-gateway
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: triton-gateway}
  minReplicas: 2
  maxReplicas: 8
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: 80}
