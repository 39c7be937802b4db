# Works with either layout. It is separate because it needs the Prometheus Operator's CRDs.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [monitors.yaml, rules.yaml]
