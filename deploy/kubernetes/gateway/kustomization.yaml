# Gateways alone. Patch in GATEWAY_TRITON, or apply ../sidecar or ../tier instead.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [gateway.yaml]
