# Cases for `promtool test rules`. One sample a minute; a case without exp_alerts expects none.
rule_files: [../../deploy/prometheus/alerts.yml]
evaluation_interval: 1m

tests:
  - name: a lasting hang and a restart loop fire, and one cured hang does not
    interval: 1m
    input_series:
      - series: gateway_model_health{model="stuck", replica="t:8001", state="hung"}
        values: 0x9 1x10
      - series: gateway_model_health{model="looping", replica="t:8001", state="hung"}
        values: 0x9 1 0 1 0 1 0 1 0 1 0
      - series: gateway_model_health{model="cured", replica="t:8001", state="hung"}
        values: 0x12 1 0x6
      - series: gateway_model_health{model="fine", replica="t:8001", state="healthy"}
        values: 1x20
    alert_rule_test:
      - {alertname: GatewayModelHung, eval_time: 10m}
      - alertname: GatewayModelHung
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: critical, model: stuck, replica: "t:8001"}
            exp_annotations: {summary: "stuck hangs on t:8001."}
          - exp_labels: {severity: critical, model: looping, replica: "t:8001"}
            exp_annotations: {summary: "looping hangs on t:8001."}

  - name: a failed model
    interval: 1m
    input_series:
      - series: gateway_model_health{model="m", replica="t:8001", state="failed"}
        values: 0 1 0 1x5
    alert_rule_test:
      - {alertname: GatewayModelFailed, eval_time: 3m}
      - alertname: GatewayModelFailed
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, model: m, replica: "t:8001"}
            exp_annotations: {summary: "m has failed on t:8001."}

  - name: an older version that hangs or has failed
    interval: 1m
    input_series:
      - series: gateway_version_health{model="m", version="1", replica="t:8001", state="hung"}
        values: 1x5
      - series: gateway_version_health{model="m", version="2", replica="t:8001", state="failed"}
        values: 1x5
    alert_rule_test:
      - alertname: GatewayModelHung
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: critical, model: m, replica: "t:8001"}
            exp_annotations: {summary: "m hangs on t:8001."}
      - alertname: GatewayModelFailed
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: critical, model: m, replica: "t:8001"}
            exp_annotations: {summary: "m has failed on t:8001."}

  - name: a model that keeps raising fires, and a few bad requests do not
    interval: 1m
    input_series:
      - {series: 'gateway_requests_total{model="broken", code="model_error"}', values: 0+100x10}
      - {series: 'gateway_requests_total{model="fine", code="ok"}', values: 0+100x10}
      - {series: 'gateway_requests_total{model="fine", code="model_error"}', values: 0+2x10}
    alert_rule_test:
      - {alertname: GatewayModelErrors, eval_time: 4m}
      - alertname: GatewayModelErrors
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: warning, model: broken}
            exp_annotations: {summary: Over 5% of the requests for broken fail in the model.}

  - name: sustained shedding fires, and a burst or a trickle does not
    interval: 1m
    input_series:
      - {series: 'gateway_requests_total{model="busy", code="ok"}', values: 0+90x20}
      - {series: 'gateway_requests_total{model="busy", code="overloaded"}', values: 0+10x20}
      - {series: 'gateway_shed_total{model="busy", reason="deadline"}', values: 0+10x20}
      - {series: 'gateway_requests_total{model="burst", code="ok"}', values: 0+100x20}
      - {series: 'gateway_shed_total{model="burst", reason="deadline"}', values: 0x13 500x6}
      - {series: 'gateway_requests_total{model="trickle", code="ok"}', values: 0+100x20}
      - {series: 'gateway_shed_total{model="trickle", reason="deadline"}', values: 0+1x20}
    alert_rule_test:
      - {alertname: GatewayShedding, eval_time: 9m}
      - alertname: GatewayShedding
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, model: busy}
            exp_annotations: {summary: Over 5% of the requests for busy are refused with 429.}

  - name: missed deadlines
    interval: 1m
    input_series:
      - {series: 'gateway_requests_total{model="slow", code="ok"}', values: 0+95x10}
      - {series: 'gateway_requests_total{model="slow", code="deadline_exceeded"}', values: 0+5x10}
      - {series: 'gateway_requests_total{model="fine", code="ok"}', values: 0+999x10}
      - {series: 'gateway_requests_total{model="fine", code="deadline_exceeded"}', values: 0+1x10}
    alert_rule_test:
      - {alertname: GatewayMissingDeadlines, eval_time: 4m}
      - alertname: GatewayMissingDeadlines
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: warning, model: slow}
            exp_annotations: {summary: Over 1% of the requests for slow miss their deadline.}

  - name: lasting fallback fires, and one burst does not
    interval: 1m
    input_series:
      - {series: 'gateway_shm_fallbacks_total{reason="not_shared"}', values: 0+3x20}
      - {series: 'gateway_shm_fallbacks_total{reason="no_room"}', values: 0x15 40x4}
    alert_rule_test:
      - {alertname: GatewaySharedMemoryFallback, eval_time: 14m}
      - alertname: GatewaySharedMemoryFallback
        eval_time: 18m
        exp_alerts:
          - exp_labels: {severity: warning, reason: not_shared}
            exp_annotations: {summary: "Large tensors bypass shared memory: not_shared."}

  - name: no replica, whether all are down or none is known
    interval: 1m
    input_series:
      - {series: 'gateway_ready{instance="down"}', values: 0x5}
      - {series: 'gateway_replica_up{instance="down", replica="a"}', values: 0x5}
      - {series: 'gateway_ready{instance="unresolved"}', values: 0x5}
      - {series: 'gateway_ready{instance="half"}', values: 1x5}
      - {series: 'gateway_replica_up{instance="half", replica="a"}', values: 0x5}
      - {series: 'gateway_replica_up{instance="half", replica="b"}', values: 1x5}
      - {series: 'gateway_ready{instance="scaled to zero"}', values: 1x5}
    alert_rule_test:
      - {alertname: GatewayNoReplica, eval_time: 0m}
      - alertname: GatewayNoReplica
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical, instance: down}
            exp_annotations: {summary: The gateway at down reaches no Triton.}
          - exp_labels: {severity: critical, instance: unresolved}
            exp_annotations: {summary: The gateway at unresolved reaches no Triton.}

  - name: at zero, only demand that no Triton meets is a fault
    interval: 1m
    input_series:
      - {series: 'gateway_ready{instance="idle"}', values: 1x20}
      - {series: 'gateway_replicas_wanted{instance="idle", model="m"}', values: 1x2 0x18}
      - {series: 'gateway_ready{instance="started"}', values: 1x20}
      - {series: 'gateway_replicas_wanted{instance="started", model="m"}', values: 1x20}
      - {series: 'gateway_replica_up{instance="started", replica="a"}', values: _x10 1x10}
      - {series: 'gateway_ready{instance="stuck"}', values: 1x20}
      - {series: 'gateway_replicas_wanted{instance="stuck", model="m"}', values: 1x8 0x2 1x9}
    alert_rule_test:
      - {alertname: GatewayStuckAtZero, eval_time: 14m}
      - {alertname: GatewayNoReplica, eval_time: 18m}
      - alertname: GatewayStuckAtZero
        eval_time: 18m
        exp_alerts:
          - exp_labels: {severity: critical, instance: stuck}
            exp_annotations: {summary: "The gateway at stuck has requests, and no Triton has come."}

  - name: a gateway that stops answering, and then leaves the targets
    interval: 1m
    input_series:
      - {series: 'up{job="triton-gateway", instance="g"}', values: 1x4 0x4 stale}
    alert_rule_test:
      - {alertname: GatewayDown, eval_time: 5m}
      - alertname: GatewayDown
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: critical, job: triton-gateway, instance: g}
            exp_annotations: {summary: A gateway cannot be scraped.}
      - alertname: GatewayDown
        eval_time: 13m
        exp_alerts:
          - exp_labels: {severity: critical, job: triton-gateway}
            exp_annotations: {summary: A gateway cannot be scraped.}

  - name: a config file is refused, and corrected ten minutes later
    interval: 1m
    input_series:
      - {series: 'gateway_config_reloads_total{instance="g", result="error"}', values: 0x2 1x17}
      - {series: 'gateway_config_reloads_total{instance="g", result="ok"}', values: 0+1x20}
      - {series: 'gateway_config_refused{instance="g"}', values: 0x2 1x9 0x7}
    alert_rule_test:
      - {alertname: GatewayConfigRefused, eval_time: 2m}
      - alertname: GatewayConfigRefused
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, instance: g}
            exp_annotations: {summary: The gateway at g has refused its config file.}
      - {alertname: GatewayConfigRefused, eval_time: 14m}

  - name: a background loop fails for five minutes
    interval: 1m
    input_series:
      - {series: 'gateway_loop_failing{instance="g", loop="poll"}', values: 1x5 stale}
    alert_rule_test:
      - {alertname: GatewayLoopFailing, eval_time: 1m}
      - alertname: GatewayLoopFailing
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: warning, instance: g, loop: poll}
            exp_annotations: {summary: The loop poll of the gateway at g keeps failing.}
      - {alertname: GatewayLoopFailing, eval_time: 7m}

  - name: two gateways show one rollback, until the rollout is tried again
    interval: 1m
    input_series:
      - {series: 'gateway_rollout_rolled_back{instance="g", name="price", cause="errors"}', values: _ _ 1x3 stale}
      - {series: 'gateway_rollout_rolled_back{instance="h", name="price", cause="errors"}', values: _ _ 1x3 stale}
    alert_rule_test:
      - {alertname: GatewayRolloutRolledBack, eval_time: 1m}
      - alertname: GatewayRolloutRolledBack
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: warning, name: price, cause: errors}
            exp_annotations: {summary: The rollout price was rolled back for errors.}
      - {alertname: GatewayRolloutRolledBack, eval_time: 7m}

  - name: the store of rates stays away
    interval: 1m
    input_series:
      - {series: 'gateway_rate_limit_store_down{instance="g"}', values: 0 1x9}
      - {series: 'gateway_store_down{instance="g"}', values: 0 1x9}
    alert_rule_test:
      - {alertname: GatewayStoreDown, eval_time: 2m}
      - alertname: GatewayStoreDown
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: warning, instance: g}
            exp_annotations: {summary: The gateway at g cannot use its store.}
      - {alertname: GatewayRateLimitStoreDown, eval_time: 4m}
      - alertname: GatewayRateLimitStoreDown
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: warning, instance: g}
            exp_annotations: {summary: The gateway at g limits rates without the store.}
