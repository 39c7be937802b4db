# Values for prometheus-adapter's Helm chart: they hand the queue's length to the autoscalers.
rules:
  custom:
    - &queue
      seriesQuery: gateway_queued_requests{namespace!="",pod!=""}
      resources:
        overrides:
          namespace: {resource: namespace}
          pod: {resource: pod}
      metricsQuery: sum by (<<.GroupBy>>) (avg_over_time(<<.Series>>{<<.LabelMatchers>>}[1m]))
  external:
    - <<: *queue
      metricsQuery: sum(avg_over_time(<<.Series>>{<<.LabelMatchers>>}[1m]))
