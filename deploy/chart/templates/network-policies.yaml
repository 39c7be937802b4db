{{- if .Values.networkPolicy.enabled }}
{{- $gateways := include "gateway.labels" (list . "triton-gateway") | fromYaml | toJson }}
{{- $tier := eq .Values.layout "tier" }}
# Only Prometheus may read the gateway's metrics.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "gateway.metadata" (list . (include "gateway.name" .) "triton-gateway") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{ $gateways }}
  ingress:
    - ports: [{port: http}, {port: grpc}]
      {{- with .Values.networkPolicy.callers }}
      from:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    {{- /* With no peers, a rule would admit everyone. */}}
    {{- with .Values.networkPolicy.prometheus }}
    - ports: [{port: metrics}]
      from:
        {{- toYaml . | nindent 8 }}
    {{- end }}
{{- if ne .Values.layout "external" }}
---
# Triton checks no keys, so only the gateways may call it, and only Prometheus may scrape it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "gateway.metadata" (list . (include "triton.name" .) "triton") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{ include "gateway.labels" (list . (ternary "triton" "triton-gateway" $tier)) | fromYaml | toJson }}
  ingress:
    {{- if $tier }}
    - ports: [{port: grpc}]
      from:
        - podSelector:
            matchLabels: {{ $gateways }}
    {{- end }}
    {{- with .Values.networkPolicy.prometheus }}
    - ports: [{port: 8002}] # by number, since a name may not be found in an init container
      from:
        {{- toYaml . | nindent 8 }}
    {{- end }}
{{- end }}
{{- if .Values.valkey.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "gateway.metadata" (list . (include "valkey.name" .) "valkey") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{ include "gateway.labels" (list . "valkey") | fromYaml | toJson }}
  ingress:
    - ports: [{port: redis}]
      from:
        - podSelector:
            matchLabels: {{ $gateways }}
{{- end }}
{{- end }}
