# Every released setting, none at its default. settings.yaml says what each must come to.
host: 127.0.0.2
port: 9090
workers: 3
triton: [127.0.0.2:9001, 127.0.0.3]
channels: 4
timeout_ms: 30000
max_timeout_ms: 120000
max_queue_ms: 900
heartbeat_ms: 1500
shutdown:
  delay_ms: 1
  timeout_ms: 7000
models:
  detector:
    timeout_ms: 2000
    max_queue_ms: 300
    max_inflight: 6
    hung_after_ms: 45000
    retry: false
    cancel: false
    probe:
      inputs: {IMAGE: {file: cat.jpg}, SIZE: [2, 3]}
      parameters: {mode: fast}
      outputs: {SCORE: [0.93], MASK: {file: mask.npy}}
      tolerance: 0.01
  My-Model.v2:
    probe: off
health:
  required_models: [detector, My-Model.v2]
  probe_interval_ms: 4000
  max_probes_per_second: 50
  hung_after_ms: 20000
  restart_after_ms: 35000
limits:
  max_body_bytes: 64MiB
  max_json_values: 5000
  max_parts: 8
  max_collected_bytes: 1000000
  max_queued_requests: 100
  max_queued_bytes: 1GiB
  upload_timeout_ms: 11000
  download_timeout_ms: 12000
  idle_timeout_ms: 13000
shm:
  mode: off
  min_bytes: 64KiB
  max_bytes: 200MB
  file_mode: "0660"
auth:
  api_keys_file: keys.txt
tls:
  cert_file: cert.pem
  key_file: key.pem
triton_tls:
  enabled: true
  ca_file: ca.pem
  cert_file: cert.pem
  key_file: key.pem
  server_name: triton.test
cors:
  origins: [https://app.test]
metrics:
  port: 9091
log:
  level: debug
  format: text
  every_request: true
