# Values for prometheus-adapter's Helm chart: they hand the gateways' metrics to the autoscalers.
rules:
  custom:
    - &queue # for autoscalers of your own
      seriesQuery: gateway_queued_requests{namespace!="",pod!=""}
      resources:
        overrides:
          namespace: {resource: namespace}
          pod: {resource: pod}
      metricsQuery: sum by (<<.GroupBy>>) (avg_over_time(<<.Series>>{<<.LabelMatchers>>}[1m]))
  external:
    - <<: *queue
      metricsQuery: sum(avg_over_time(<<.Series>>{<<.LabelMatchers>>}[1m]))
    # Found through gateway_ready, which is there before the first request.
    - seriesQuery: gateway_ready{namespace!=""}
      name: {as: gateway_replicas_wanted}
      resources:
        overrides:
          namespace: {resource: namespace}
      metricsQuery: >-
        sum(max by (instance, model) (gateway_replicas_wanted{<<.LabelMatchers>>}))
        or 0 * count(gateway_ready{<<.LabelMatchers>>})
