# name: [type, labels]. The labels are exact, as a new one changes what queries return.
metrics:
  gateway_requests_total: [counter, [code, model]]
  gateway_request_duration_seconds: [histogram, [model]]
  gateway_stage_duration_seconds: [histogram, [model, stage]]
  gateway_inflight_requests: [gauge, [model]]
  gateway_queued_requests: [gauge, [model]]
  gateway_concurrency_limit: [gauge, [model]]
  gateway_queued_bytes: [gauge, []]
  gateway_shed_total: [counter, [model, reason]]
  gateway_retries_total: [counter, [model, reason]]
  gateway_shm_requests_total: [counter, [model]]
  gateway_shm_fallbacks_total: [counter, [reason]]
  gateway_shm_reserved_bytes: [gauge, []]
  gateway_shm_used_bytes: [gauge, []]
  gateway_ready: [gauge, []]
  gateway_replica_up: [gauge, [replica]]
  gateway_model_health: [gauge, [model, replica, state]]
  gateway_probe_duration_seconds: [histogram, [model]]
  gateway_event_loop_lag_seconds: [histogram, []]
  gateway_event_loop_tasks: [gauge, []]
  gateway_workers: [gauge, []]
  gateway_build_info: [gauge, [version]]

# Of every histogram, as text: that is how a query names them.
buckets: ["0.001", "0.0025", "0.005", "0.01", "0.025", "0.05", "0.1", "0.25", "0.5", "1.0", "2.5",
          "5.0", "10.0", "30.0", "60.0", "+Inf"]

label_values:
  gateway_requests_total:
    code: [ok, cancelled, invalid_request, unauthorized, not_found, slow_body, too_large,
           overloaded, model_error, replica_lost, unavailable, deadline_exceeded]
  gateway_stage_duration_seconds:
    stage: [upload, decode, queue, triton, encode]
  gateway_shed_total:
    # `cpu` is released too, but whether it occurs depends on the machine's speed.
    reason: [deadline, queue_time, queue_full, bytes, triton_queue]
  gateway_retries_total:
    reason: [replica_lost, output_size]
  gateway_shm_fallbacks_total:
    reason: [not_shared, disabled, no_permission, no_room]
  gateway_model_health:
    state: [healthy, unverified, hung, failed, absent]

every_log_line:
  time: ~\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d[.\d]*(Z|\+00:00)$
  level: <text>
  message: <text>
  pid: <number>

log_lines:
  - {message: request, level: info, request_id: fine, model: puppet, status: 200, code: ok,
     ms: <number>}
  - {message: request, level: info, status: 400, code: invalid_request}
  - {message: request, level: info, status: 404, error: <text>, similar_skipped: <number>}
  - {message: request, level: warning, status: 429, code: overloaded}
  - {message: request, level: warning, status: 502, code: model_error, error: "~(?s).*model\\.py"}
  - {message: request, level: warning, status: 504, code: deadline_exceeded}
  - {replica: <text>, model: signs, state: healthy}

spans:
  - name: POST /infer
    kind: SPAN_KIND_SERVER
    service: triton-gateway
    children: {<includes>: [upload, decode, queue, triton, encode]}
    attributes:
      gateway.request_id: fine
      gateway.model: puppet
      gateway.code: ok
      http.response.status_code: 200
      http.request.method: POST
      http.route: /infer
      url.path: /infer
      url.scheme: http
      network.protocol.version: "1.1"
      client.address: 127.0.0.1
      user_agent.original: <text>
      gateway.tenant: default
  - name: POST /infer
    attributes: {gateway.code: model_error, http.response.status_code: 502, error.type: <text>}
  - {name: "POST /v2/models/{name}/infer"}
  - {name: "POST /v2/models/{name}/generate"}
  - {name: "POST /v2/models/{name}/generate_stream"}
