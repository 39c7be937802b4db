# Whole lists of public names. The tests fail if the source has one more, or one fewer.

# code, HTTP status and gRPC status. A model's own status can replace these; see errors.yaml.
errors:
  - [invalid_request, 400, INVALID_ARGUMENT]
  - [invalid_request, 400, UNIMPLEMENTED]
  - [context_length_exceeded, 400, INVALID_ARGUMENT]
  - [unauthorized, 401, UNAUTHENTICATED]
  - [forbidden, 403, PERMISSION_DENIED]
  - [not_found, 404, NOT_FOUND]
  - [invalid_request, 405, UNIMPLEMENTED]
  - [slow_body, 408, DEADLINE_EXCEEDED]
  - [too_large, 413, RESOURCE_EXHAUSTED]
  - [overloaded, 429, RESOURCE_EXHAUSTED]
  - [rate_limited, 429, RESOURCE_EXHAUSTED]
  - [cancelled, 499, CANCELLED]
  - [internal, 500, INTERNAL]
  - [model_error, 502, INTERNAL]
  - [replica_lost, 502, UNAVAILABLE]
  - [unavailable, 503, UNAVAILABLE]
  - [deadline_exceeded, 504, DEADLINE_EXCEEDED]

# Those that begin with x-.
headers: [x-accel-buffering, x-content-type-options, x-priority, x-replay, x-request-id,
          x-routing-key, x-should-retry, x-split-batch, x-timeout-ms]

log fields: [time, level, message, pid, traceback, alias, changed, code, dropped, error, event,
             issuer, keys, model, ms, reason, replica, request_id, result, similar_skipped, source,
             state, status, subject, tenant, triton_pid, version, why, worker, workers,
             grpc_port, http_port, metrics_port]

alerts: [GatewayModelHung, GatewayModelFailed, GatewayModelErrors, GatewayShedding,
         GatewayMissingDeadlines, GatewaySharedMemoryFallback, GatewayConfigRefused,
         GatewayLoopFailing, GatewayRolloutRolledBack, GatewayStoreDown, GatewayRateLimitStoreDown,
         GatewayNoReplica, GatewayStuckAtZero, GatewayDown]

# The values of labels, and of fields in /status and in the log.
words:
  rollout states: [shadowing, stepping, done, rolled_back]
  rollback causes: [errors, disagreement, latency, health]
  reasons to load or unload: [admin, request, restore, heal, room, idle]
  health states: [healthy, unverified, hung, failed, absent]

# Every field of these replies, by its place. `[]` stands for the items of a list.
fields:
  GET /status:
    "": [state, ready, summary, problems, time, gateway_version, workers, tenant, own_traffic_only,
         complete, history_step_seconds, total, replicas, models, aliases, rollouts, tenants, events]
    total: [&figures [requests_per_second, errors_per_second, refusals_per_second,
            rate_limited_per_second, requests, errors, refusals, invalid, mean_ms, p50_ms, p99_ms],
            history]
    total.history: &history [requests_per_second, errors_per_second, refusals_per_second, mean_ms]
    problems[]: [what, reason, fix, since, model, version, replica]
    replicas[]: [replica, up, since]
    models[]: [*figures, history, name, state, queued, merged, why_not_merged, shared_memory, versions]
    models[].history: *history
    models[].versions[]: [*figures, version, state, replicas]
    models[].versions[].replicas[]: [replica, state, ejected, since, reason, fix, served, failed, last_error]
    aliases[]: [*figures, history, name, state, targets]
    aliases[].history: *history
    aliases[].targets[]: [model, version, state, failing, configured_share, real_share, requests,
                          errors, mean_ms, p50_ms, p99_ms]
    rollouts[]: [name, state, weight, reason, cause, since, steps, why_not_shadowed, from, to,
                 compared, disagreed, agreement, dropped, disagreeing_requests]
    rollouts[].from: &side [model, version, state, requests, errors, p50_ms, p95_ms]
    rollouts[].to: *side
    tenants[]: [*figures, history, name, share, rate_limit, model_seconds, real_share]
    tenants[].history: *history
    events[]: [at, kind, warning, message, detail, models, replica]
  GET /models:
    "": [models]
    models[]: [name, targets, loaded, versions, health, inputs, outputs, max_batch_size, decoupled,
               stateful, merged, why_not_merged, split, retry, version]
    models[].targets[]: [model, version, weight]
    models[].inputs[]: [name, datatype, shape, optional]
    models[].outputs[]: [name, datatype, shape]
