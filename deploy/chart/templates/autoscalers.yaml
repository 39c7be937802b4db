{{- $scaling := .Values.autoscaling }}
{{- $target := include "triton.deployment" . }}
{{- $part := ternary "triton-gateway" "triton" (eq .Values.layout "sidecar") }}
{{- if eq $scaling.mode "hpa" }}
# The sum over all gateways and models, divided by how busy each Triton should be.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "gateway.metadata" (list . $target $part) | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ $target }}}
  minReplicas: {{ int $scaling.minReplicas }}
  maxReplicas: {{ int $scaling.maxReplicas }}
  metrics:
    - type: External
      external:
        metric:
          name: gateway_replicas_wanted
          {{- if not .Values.standalone }}
          selector:
            matchLabels: {service: {{ include "gateway.name" . }}-metrics}
          {{- end }}
        target: {type: AverageValue, averageValue: {{ round (mulf $scaling.utilization 1000) 0 | int }}m}
  behavior:
    scaleDown: {stabilizationWindowSeconds: {{ int $scaling.scaleDownSeconds }}}
{{- else if eq $scaling.mode "keda" }}
{{- /* Gateways that report no demand give 0. Gateways that are not scraped give an error, and not 0. */}}
{{- $series := include "gateway.series" . }}
{{- $query := printf "sum(max by (instance, model) (gateway_replicas_wanted{%s})) or 0 * count(gateway_ready{%s})" $series $series }}
{{- $trigger := dict "serverAddress" $scaling.keda.prometheus "query" $query "threshold" (toString $scaling.utilization) "ignoreNullValues" "false" }}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  {{- include "gateway.metadata" (list . $target $part) | nindent 2 }}
spec:
  scaleTargetRef: {name: {{ $target }}}
  minReplicaCount: {{ int $scaling.minReplicas }}
  maxReplicaCount: {{ int $scaling.maxReplicas }}
  {{- if include "triton.scalesToZero" . }}
  pollingInterval: 5 # requests wait meanwhile
  cooldownPeriod: {{ int $scaling.keda.idleSeconds }}
  # Or KEDA would stop all Tritons at once, if it has not yet seen a request.
  initialCooldownPeriod: {{ int $scaling.keda.idleSeconds }}
  {{- end }}
  advanced:
    horizontalPodAutoscalerConfig:
      name: {{ $target }}-keda # the default may be too long
      behavior:
        scaleDown: {stabilizationWindowSeconds: {{ int $scaling.scaleDownSeconds }}}
  triggers:
    - type: prometheus
      metricType: AverageValue
      metadata:
        {{- mergeOverwrite $trigger $scaling.keda.metadata | toYaml | nindent 8 }}
      {{- with $scaling.keda.authenticationRef }}
      authenticationRef:
        {{- toYaml . | nindent 8 }}
      {{- end }}
{{- end }}
{{- if .Values.gateway.autoscaling.enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "gateway.metadata" (list . (include "gateway.name" .) "triton-gateway") | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ include "gateway.name" . }}}
  minReplicas: {{ int .Values.gateway.replicas }}
  maxReplicas: {{ int .Values.gateway.autoscaling.maxReplicas }}
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: {{ int .Values.gateway.autoscaling.cpuPercent }}}
{{- end }}
