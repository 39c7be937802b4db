# docs/operations.md says what to do on each.
groups:
  - name: triton-gateway
    rules:
      - alert: GatewayModelHung
        # Over a window, so that restarts between one hang and the next do not reset the alert.
        expr: >-
          max by (namespace, model, replica)
          (avg_over_time(gateway_model_health{state="hung"}[5m])
          or avg_over_time(gateway_version_health{state="hung"}[5m])) > 0.2
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model }} hangs on {{ $labels.replica }}."
      - alert: GatewayModelFailed
        expr: >-
          max by (namespace, model, replica)
          (gateway_model_health{state="failed"} or gateway_version_health{state="failed"}) == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model }} has failed on {{ $labels.replica }}."
      - alert: GatewayModelErrors
        expr: >-
          sum by (namespace, model) (rate(gateway_requests_total{code="model_error"}[2m]))
          / sum by (namespace, model) (rate(gateway_requests_total[2m])) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Over 5% of the requests for {{ $labels.model }} fail in the model."
      - alert: GatewayShedding
        expr: >-
          sum by (namespace, model) (rate(gateway_shed_total[2m]))
          / sum by (namespace, model) (rate(gateway_requests_total[2m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Over 5% of the requests for {{ $labels.model }} are refused with 429."
      - alert: GatewayMissingDeadlines
        expr: >-
          sum by (namespace, model) (rate(gateway_requests_total{code="deadline_exceeded"}[2m]))
          / sum by (namespace, model) (rate(gateway_requests_total[2m])) > 0.01
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Over 1% of the requests for {{ $labels.model }} miss their deadline."
      - alert: GatewaySharedMemoryFallback
        expr: sum by (namespace, reason) (rate(gateway_shm_fallbacks_total[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Large tensors bypass shared memory: {{ $labels.reason }}."
      - alert: GatewayConfigRefused
        expr: >-
          max by (namespace, instance) (increase(gateway_config_reloads_total{result="error"}[5m])) > 0
          or max by (namespace, instance) (gateway_config_refused) > 0
        labels: {severity: warning}
        annotations:
          summary: "The gateway at {{ $labels.instance }} has refused its config file."
      - alert: GatewayLoopFailing
        expr: max by (namespace, instance, loop) (gateway_loop_failing) > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The loop {{ $labels.loop }} of the gateway at {{ $labels.instance }} keeps failing."
      - alert: GatewayRolloutRolledBack
        expr: max by (namespace, name, cause) (gateway_rollout_rolled_back) > 0
        labels: {severity: warning}
        annotations:
          summary: "The rollout {{ $labels.name }} was rolled back for {{ $labels.cause }}."
      - alert: GatewayStoreDown
        expr: max by (namespace, instance) (gateway_store_down) > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The gateway at {{ $labels.instance }} cannot use its store."
      - alert: GatewayRateLimitStoreDown
        expr: max by (namespace, instance) (gateway_rate_limit_store_down) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The gateway at {{ $labels.instance }} limits rates without the store."
      - alert: GatewayNoReplica
        # `unless`, since a gateway that has not polled yet has no gateway_replica_up series.
        # With scale_to_zero a gateway is ready without a Triton, and the next alert applies.
        expr: >-
          max by (namespace, instance) (gateway_ready) == 0
          unless on (namespace, instance) gateway_replica_up == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The gateway at {{ $labels.instance }} reaches no Triton."
      - alert: GatewayStuckAtZero
        # Over a window, since callers who get no answer may try only now and then.
        expr: >-
          max by (namespace, instance) (max_over_time(gateway_replicas_wanted[5m])) > 0
          and on (namespace, instance) gateway_ready == 1
          unless on (namespace, instance) gateway_replica_up == 1
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: "The gateway at {{ $labels.instance }} has requests, and no Triton has come."
      - alert: GatewayDown
        expr: up{job="triton-gateway"} == 0 or absent(up{job="triton-gateway"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: A gateway cannot be scraped.
