# name: [its default, its value from gateway.yaml, a variable's text for that same value]
# NAME is `detector`, and FOLDER is this folder.
settings:
  host: [127.0.0.1, 127.0.0.2, 127.0.0.2]
  port: [8080, 9090, "9090"]
  workers: [1, 3, "3"]
  triton: [[localhost:8001], [127.0.0.2:9001, 127.0.0.3:8001], "127.0.0.2:9001,127.0.0.3"]
  channels: [2, 4, "4"]
  timeout_ms: [60000, 30000, "30000"]
  max_timeout_ms: [3600000, 120000, "120000"]
  max_queue_ms: [null, 900, "900"]
  heartbeat_ms: [5000, 1500, "1500"]
  shutdown.delay_ms: [0, 1, "1"]
  shutdown.timeout_ms: [25000, 7000, "7000"]
  models.NAME.timeout_ms: [null, 2000, "2000"]
  models.NAME.max_queue_ms: [null, 300, "300"]
  models.NAME.max_inflight: [null, 6, "6"]
  models.NAME.hung_after_ms: [null, 45000, "45000"]
  models.NAME.retry: [true, false, "false"]
  models.NAME.cancel: [true, false, "false"]
  models.NAME.probe: [auto, <present>, null]
  models.NAME.probe.inputs:
    - {}
    - {IMAGE: {file: FOLDER/cat.jpg}, SIZE: [2, 3]}
    - '{"IMAGE": {"file": "FOLDER/cat.jpg"}, "SIZE": [2, 3]}'
  models.NAME.probe.parameters: [{}, {mode: fast}, '{"mode": "fast"}']
  models.NAME.probe.outputs:
    - {}
    - {SCORE: [0.93], MASK: {file: FOLDER/mask.npy}}
    - '{"SCORE": [0.93], "MASK": {"file": "FOLDER/mask.npy"}}'
  models.NAME.probe.tolerance: [0.00001, 0.01, "0.01"]
  health.required_models: [all, [detector, My-Model.v2], "detector,My-Model.v2"]
  health.probe_interval_ms: [2000, 4000, "4000"]
  health.max_probes_per_second: [null, 50, "50"]
  health.hung_after_ms: [null, 20000, "20000"]
  health.restart_after_ms: [15000, 35000, "35000"]
  limits.max_body_bytes: [134217728, 67108864, 64MiB]
  limits.max_json_values: [1000000, 5000, "5000"]
  limits.max_parts: [64, 8, "8"]
  limits.max_collected_bytes: [134217728, 1000000, "1000000"]
  limits.max_queued_requests: [4096, 100, "100"]
  limits.max_queued_bytes: [536870912, 1073741824, 1GiB]
  limits.upload_timeout_ms: [10000, 11000, "11000"]
  limits.download_timeout_ms: [60000, 12000, "12000"]
  limits.idle_timeout_ms: [75000, 13000, "13000"]
  shm.mode: [auto, "off", "off"]
  shm.min_bytes: [131072, 65536, 64KiB]
  shm.max_bytes: [1073741824, 200000000, 200MB]
  shm.file_mode: [0600, 0660, "0660"]
  auth.api_keys_file: [null, FOLDER/keys.txt, FOLDER/keys.txt]
  tls.cert_file: [null, FOLDER/cert.pem, FOLDER/cert.pem]
  tls.key_file: [null, FOLDER/key.pem, FOLDER/key.pem]
  triton_tls.enabled: [false, true, "true"]
  triton_tls.ca_file: [null, FOLDER/ca.pem, FOLDER/ca.pem]
  triton_tls.cert_file: [null, FOLDER/cert.pem, FOLDER/cert.pem]
  triton_tls.key_file: [null, FOLDER/key.pem, FOLDER/key.pem]
  triton_tls.server_name: [null, triton.test, triton.test]
  cors.origins: [[], [https://app.test], https://app.test]
  metrics.port: [null, 9091, "9091"]
  log.level: [info, debug, debug]
  log.format: [auto, text, text]
  log.every_request: [false, true, "true"]

# The same, for optional.yaml.
optional:
  grpc_port: [null, 9092, "9092"]
  scale_to_zero: [false, true, "true"]
  forward_headers: [[], [x-team], X-Team]
  triton_metadata: [{}, {triton-grpc-protocol-admin: secret}, '{"triton-grpc-protocol-admin": "secret"}']
  models.NAME.merge: [auto, true, "true"]
  models.NAME.split: [null, true, "true"]
  models.NAME.forward_headers: [true, false, "false"]
  models.NAME.capture: [0, 0.1, "0.1"]
  capture.dir: [null, FOLDER/capture, FOLDER/capture]
  capture.max_bytes: [1073741824, 21474836480, 20GiB]
  capture.keep_ms: [604800000, 3600000, "3600000"]
  models.NAME.keep_loaded: [false, true, "true"]
  models.NAME.task: [null, chat, chat]
  models.NAME.tokenizer: [null, owner/name, owner/name]
  models.NAME.pooling: [null, cls, cls]
  models.NAME.chat_template: [null, FOLDER/chat.jinja, FOLDER/chat.jinja]
  models.NAME.prompt: [null, "query: ", "query: "]
  models.NAME.truncate: [null, start, start]
  models.NAME.tools: [null, hermes, hermes]
  models.NAME.max_input_tokens: [null, 128, "128"]
  aliases:
    - {}
    - split: [{model: detector, version: "1", weight: 90}, {model: detector, version: "2", weight: 10}]
      plain: [{model: detector, version: ""}]
    - >-
      {"plain": "detector", "split": [{"model": "detector", "version": 1, "weight": 90},
      {"model": "detector", "version": 2, "weight": 10}]}
  rollouts.NAME.from.model: [null, old, old]
  rollouts.NAME.from.version: ["", "1", "1"]
  rollouts.NAME.to.model: [null, new, new]
  rollouts.NAME.to.version: ["", "2", "2"]
  rollouts.NAME.shadow: [0.2, 0.5, "0.5"]
  rollouts.NAME.steps: [[5, 25, 100], [10, 100], "10,100"]
  rollouts.NAME.step_requests: [200, 50, "50"]
  rollouts.NAME.step_ms: [300000, 60000, "60000"]
  rollouts.NAME.compare.tolerance: [null, null, ""]
  rollouts.NAME.compare.cosine: [null, 0.98, "0.98"]
  rollouts.NAME.compare.top: [null, null, ""]
  rollouts.NAME.require.agreement: [0.99, 0.9, "0.9"]
  rollouts.NAME.require.extra_errors: [0.01, 0.02, "0.02"]
  rollouts.NAME.require.latency_ratio: [1.5, 2, "2"]
  rollouts.NAME.attempt: [1, 2, "2"]
  loading.on_demand: [false, true, "true"]
  loading.max_models: [null, 5, "5"]
  loading.max_overlap: [0, 2, "2"]
  loading.idle_ms: [null, 600000, "600000"]
  auth.oidc: [null, <present>, '{"audience": "triton"}']
  auth.oidc.issuer: ["", "https://login.example.com", "https://login.example.com"]
  auth.oidc.audience: ["", triton, triton]
  auth.oidc.jwks_file: [null, FOLDER/jwks.json, FOLDER/jwks.json]
  tenants.NAME.claims: [null, {groups: ml-search}, '{"groups": "ml-search"}']
  tenants.NAME.keys_file: [null, FOLDER/keys.txt, FOLDER/keys.txt]
  tenants.NAME.models: [["*"], [embed, "sentiment*"], "embed,sentiment*"]
  tenants.NAME.max_priority: [null, low, low]
  tenants.NAME.admin: [false, true, "true"]
  tenants.NAME.share: [1, 3, "3"]
  tenants.NAME.requests_per_second: [null, 200, "200"]
  store: [null, "redis://valkey:6379", "redis://valkey:6379"]
  rate_limit_store: [null, "redis://valkey:6379", "redis://valkey:6379"]

words:
  models.NAME.task: [embeddings, rerank, chat]
  models.NAME.pooling: [mean, cls, last]
  models.NAME.truncate: [end, start]
  models.NAME.tools: [hermes, llama3, mistral, ignore]
  models.NAME.probe: [auto, "off"]
  models.NAME.merge: [auto]
  health.required_models: [all, any]
  shm.mode: [auto, "off", required]
  log.level: [debug, info, warning, error]
  log.format: [auto, json, text]

# None of these may stop the start.
ignored_variables:
  GATEWAY_NO_SUCH_SETTING: "1"
  GATEWAY_PORT: tcp://127.0.0.1:80
  GATEWAY_SERVICE_HOST: 127.0.0.1
  GATEWAY_PORT_80_TCP_ADDR: 127.0.0.1

# What keys.txt admits.
keys:
  accepted: [first-key, padded-key, key]
  refused: ["key # text", text, "# A comment", "# An indented comment"]
