# docs/deployment.md is the guide. values.schema.json refuses a name that is not known.

# sidecar:  each pod holds a gateway and a Triton, which share memory.
# tier:     gateway pods call Triton pods, and each side scales by itself.
# external: gateways alone, for the Tritons that `config.triton` names.
layout: sidecar

# This project's two images, triton-gateway and triton-gateway-triton.
image:
  registry: "" # such as registry.example.com/ml
  tag: "" # default: the chart's appVersion
  pullPolicy: IfNotPresent
  pullSecrets: [] # names of Secrets

# The gateway's config file (docs/configuration.md), as a map or as text. It becomes a ConfigMap.
# Text, as from `--set-file config=gateway.yaml`, reaches the gateway unchanged. For OIDC:
#   config:
#     auth:
#       oidc: {issuer: https://login.example.com, audience: triton}
#     tenants:
#       search: {claims: {groups: ml-search}}
config:

# A token belongs to the first tenant whose claims it has, and Helm sorts a map. So if several
# tenants in the map `config.tenants` have claims, list those here, in their order.
tenantOrder: []

keys:
  # Names of Secrets. Their files appear beside the config file, which names them as in
  # `keys_file: ops.keys`. That also serves for the files of `tls` and `triton_tls`.
  secrets: []

# More files beside the config file, by name, such as a chat template. They are not secret.
files: {}

gateway:
  image: "" # a whole reference, in place of the one that `image` gives
  replicas: 2 # not in `sidecar`, which has as many gateways as Tritons
  autoscaling: # by CPU, from `replicas` up; not in `sidecar`
    enabled: false
    maxReplicas: 8
    cpuPercent: 80
  resources:
    requests: {cpu: "1", memory: 1Gi}
    limits: {cpu: "2", memory: 3Gi}
  env: [] # as in a container. A secret setting goes here, with valueFrom
  envFrom: []
  volumes: [] # such as one for `config.capture.dir`
  volumeMounts: []
  pod: {} # as for `triton.pod`

triton:
  # Default: this project's image, for Python and ONNX models on a CPU. Or one of NVIDIA's:
  #   nvcr.io/nvidia/tritonserver:25.08-py3
  #   nvcr.io/nvidia/tritonserver:25.08-vllm-python-py3
  #   nvcr.io/nvidia/tritonserver:25.08-trtllm-python-py3
  image: ""
  gpus: 0 # for each Triton
  replicas: 2 # without autoscaling
  repository: # default: the example models
    volume: {} # mounted read-only at /models, such as {persistentVolumeClaim: {claimName: models}}
    path: "" # default /models. Or a folder of the image, or a URL such as s3://bucket/models
  args: [] # more flags for Triton
  command: [] # replaces the whole command, as for a model that needs mpirun
  startupSeconds: 3600 # how long Triton may take to download and load its models
  # Default: with GPUs, an old pod goes first, so that an update needs no spare GPU. Without
  # GPUs, a new pod comes first.
  rollingUpdate: {}
  shmSize: 2Gi # /dev/shm, which counts towards the memory limit
  cache: {} # the volume for downloaded weights; default: an emptyDir
  readOnlyRootFilesystem: true
  resources:
    requests: {cpu: "1", memory: 2Gi}
    limits: {cpu: "4", memory: 4Gi}
  env: []
  envFrom: []
  volumes: []
  volumeMounts: []
  # Any of annotations, labels, affinity, nodeSelector, tolerations, priorityClassName,
  # runtimeClassName and serviceAccountName. In `sidecar`, these override `gateway.pod`.
  pod: {}

# Scales the Tritons on gateway_replicas_wanted. See docs/autoscaling.md.
autoscaling:
  mode: none # or keda; or hpa, which needs prometheus-adapter
  minReplicas: 2 # 0 needs `keda`, and the layout `tier`
  maxReplicas: 8
  utilization: 0.7 # how busy each Triton should be
  scaleDownSeconds: 300 # demand must stay lower for this long before a Triton goes
  keda:
    prometheus: "" # its URL, such as http://prometheus-operated.monitoring:9090
    idleSeconds: 900 # with no demand for this long, the last Triton goes
    authenticationRef: {} # for a Prometheus that asks for it, with `metadata.authModes`
    metadata: {} # adds to, or overrides, that of the trigger

# The gateways' `store`. For a server of your own, set GATEWAY_STORE in `gateway.env` instead.
valkey:
  enabled: false
  image: docker.io/valkey/valkey:8.1-alpine
  # A Secret with the entry `password`, of letters and digits. Default: the chart makes one.
  # Set it under Argo CD or `helm template`, where each rendering would make a new password.
  existingSecret: ""
  storage: 1Gi
  storageClassName: ""
  resources:
    requests: {cpu: 100m, memory: 128Mi}
    limits: {memory: 512Mi}
  pod: {}

# ServiceMonitors and the alert rules. They need the Prometheus Operator.
monitoring:
  enabled: false
  labels: {} # those by which your Prometheus selects them
  interval: 15s

service:
  type: ClusterIP # any other needs keys or OIDC
  annotations: {}

networkPolicy:
  enabled: true
  callers: [] # peers that may call the gateway; default: all
  prometheus: # peers that may read the metrics, which need no key
    - namespaceSelector: {}
      podSelector:
        matchLabels: {app.kubernetes.io/name: prometheus}

fullnameOverride: ""
# For manifests that Helm does not manage, with one installation in a namespace: Triton's objects
# are named `triton`, and no object has a namespace. KEDA's query still needs `--namespace`.
standalone: false
