{{- if .Values.monitoring.enabled }}
{{- $name := include "gateway.name" . }}
{{- $spec := .Files.Get "files/alerts.yml" | fromYaml }}
{{- if not .Values.standalone }}
  {{- /* Each release has its own rules, which must see only its own gateways. */}}
  {{- $selector := printf "${1}{%s," (include "gateway.series" .) }}
  {{- range $spec.groups }}
    {{- range .rules }}
      {{- $braced := regexReplaceAll `\b(gateway_\w+)([^{\w]|$)` .expr "${1}{}${2}" }}
      {{- $_ := set . "expr" (regexReplaceAll `\b(gateway_\w+|up)\{` $braced $selector | replace ",}" "}") }}
      {{- $_ := set .labels "release" $.Release.Name }}
    {{- end }}
  {{- end }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "gateway.metadata" (list . $name "triton-gateway") | fromYaml | merge (dict "labels" (deepCopy .Values.monitoring.labels)) | toYaml | nindent 2 }}
spec:
  {{- toYaml $spec | nindent 2 }}
{{- end }}
