# The settings that gateway.yaml lacks, none at its default. settings.yaml says what each must come to.
grpc_port: 9092
scale_to_zero: true
forward_headers: [X-Team]
triton_metadata: {triton-grpc-protocol-admin: secret}
models:
  detector:
    merge: true
    split: true
    forward_headers: false
    capture: 0.1
    keep_loaded: true
    task: chat
    tokenizer: owner/name
    pooling: cls
    prompt: "query: "
    truncate: start
    tools: hermes
    chat_template: chat.jinja
    max_input_tokens: 128
capture: {dir: capture, max_bytes: 20GiB, keep_ms: 3600000}
aliases:
  split:
    - {model: detector, version: 1, weight: 90}
    - {model: detector, version: 2, weight: 10}
  plain: detector
rollouts:
  detector:
    from: {model: old, version: 1}
    to: {model: new, version: 2}
    shadow: 0.5
    steps: [10, 100]
    step_requests: 50
    step_ms: 60000
    compare: {cosine: 0.98}
    require: {agreement: 0.9, extra_errors: 0.02, latency_ratio: 2}
    attempt: 2
  plain-names: {from: old, to: new, compare: off}
loading:
  on_demand: true
  max_models: 5
  max_overlap: 2
  idle_ms: 600000
auth:
  oidc: {issuer: "https://login.example.com", audience: triton, jwks_file: jwks.json}
tenants:
  detector:
    keys_file: keys.txt
    claims: {groups: ml-search}
    models: [embed, "sentiment*"]
    max_priority: low
    admin: true
    share: 3
    requests_per_second: 200
store: redis://valkey:6379
rate_limit_store: redis://valkey:6379
