# Adds to the gateway's policy. Of Triton's ports, only Prometheus may reach one: its metrics.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: triton
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: triton-gateway}
  ingress:
    - ports: [{port: 8002}] # by number, since a name may not be found in an init container
      from:
        - namespaceSelector: {}
          podSelector:
            matchLabels: {app.kubernetes.io/name: prometheus}
