{{/* Short enough for a suffix, and for the labels that a StatefulSet derives from its name. */}}
{{- define "gateway.name" -}}
{{- $name := ternary .Release.Name (printf "%s-%s" .Release.Name .Chart.Name) (contains .Chart.Name .Release.Name) -}}
{{- if gt (len $name) 45 }}{{/* Long names may differ only at their ends. */}}
  {{- $name = printf "%s-%s" (trunc 36 $name | trimSuffix "-") (sha256sum $name | trunc 8) }}
{{- end }}
{{- .Values.fullnameOverride | default $name | trimSuffix "-" -}}
{{- end }}

{{- define "triton.name" -}}
{{- ternary "triton" (printf "%s-triton" (include "gateway.name" .)) .Values.standalone -}}
{{- end }}

{{- define "valkey.name" -}}
{{ include "gateway.name" . }}-valkey
{{- end }}

{{/* The Deployment whose pods hold a Triton. */}}
{{- define "triton.deployment" -}}
{{- include (ternary "gateway.name" "triton.name" (eq .Values.layout "sidecar")) . -}}
{{- end }}

{{/* Takes (list $ PART). A Deployment's selector cannot change, so neither can these. */}}
{{- define "gateway.labels" -}}
app.kubernetes.io/name: {{ last . }}
{{- if not (first .).Values.standalone }}
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
{{- end }}
{{- end }}

{{/* Takes (list $ NAME PART). */}}
{{- define "gateway.metadata" -}}
name: {{ index . 1 }}
{{- if not (first .).Values.standalone }}
namespace: {{ (first .).Release.Namespace | quote }}
{{- end }}
labels:
  {{- include "gateway.labels" (list (first .) (last .)) | nindent 2 }}
{{- end }}

{{/* Takes (list $ NAME), for one of this project's images. */}}
{{- define "gateway.image" -}}
{{- $image := (first .).Values.image -}}
{{- with $image.registry }}{{ trimSuffix "/" . }}/{{ end }}{{ last . }}:{{ $image.tag | default (first .).Chart.AppVersion }}
{{- end }}

{{/* Selects the series of this release's gateways, by labels that the Prometheus Operator adds. */}}
{{- define "gateway.series" -}}
namespace="{{ .Release.Namespace }}",service="{{ include "gateway.name" . }}-metrics"
{{- end }}
