# For either layout. Apart from them, as it needs the Prometheus Operator's resource types.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [monitors.yaml, rules.yaml]
