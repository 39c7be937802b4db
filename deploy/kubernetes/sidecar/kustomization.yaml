# Each pod holds a Triton and its gateway, which share memory.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [sidecar.yaml]
