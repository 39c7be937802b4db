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
    keep_loaded: true
    task: chat
    tokenizer: owner/name
    pooling: cls
    prompt: "query: "
    truncate: start
    tools: hermes
    chat_template: chat.jinja
    max_input_tokens: 128
aliases:
  split:
    - {model: detector, version: 1, weight: 90}
    - {model: detector, version: 2, weight: 10}
  plain: detector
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
