# Gateways in front of a headless service of Triton pods; each side scales by itself.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [tier.yaml]
