# What both layouts share. Apply ../sidecar or ../tier, not this.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [gateway.yaml]
