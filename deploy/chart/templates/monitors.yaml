{{- if .Values.monitoring.enabled }}
{{- $monitors := dict "triton-gateway" (include "gateway.name" .) }}
{{- if ne .Values.layout "external" }}{{ $_ := set $monitors "triton" (include "triton.name" .) }}{{ end }}
{{- range $part, $name := $monitors }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "gateway.metadata" (list $ $name $part) | fromYaml | merge (dict "labels" (deepCopy $.Values.monitoring.labels)) | toYaml | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "gateway.labels" (list $ $part) | nindent 6 }}
  jobLabel: app.kubernetes.io/name # the alerts expect the job `triton-gateway`
  endpoints:
    - {port: metrics, interval: {{ $.Values.monitoring.interval }}}
{{- end }}
{{- end }}
