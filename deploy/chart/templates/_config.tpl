{{- define "gateway.configText" -}}
{{- $config := .Values.config }}
{{- if kindIs "string" $config }}{{ $config }}
{{- else if and $config .Values.tenantOrder (kindIs "map" $config.tenants) }}
{{- /* toYaml would sort the tenants. */ -}}
tenants:
{{ range concat .Values.tenantOrder (keys $config.tenants | sortAlpha) | uniq }}
{{- with pick $config.tenants . }}{{ toYaml . | indent 2 }}
{{ end }}
{{- end }}
{{- with omit $config "tenants" }}{{ toYaml . }}
{{ end }}
{{- else if $config }}{{ toYaml $config }}
{{ end }}
{{- end }}

{{/* Takes (list $ "auth.oidc.issuer"). Gives that setting as text; nothing if it is unset or false. */}}
{{- define "gateway.setting" -}}
{{- $found := include "gateway.configText" (first .) | fromYaml -}}
{{- range splitList "." (last .) -}}
  {{- if kindIs "map" $found }}{{ $found = get $found . }}{{ else }}{{ $found = "" }}{{ end -}}
{{- end -}}
{{- if not (has (toString $found | lower) (list "<nil>" "map[]" "false")) }}{{ $found }}{{ end -}}
{{- end }}

{{/* The gateway follows its config file, so only these settings replace its pods. */}}
{{- define "gateway.restartChecksum" -}}
{{- $values := list -}}
{{- range .Files.Get "files/need-a-restart.yaml" | fromYamlArray -}}
  {{- $values = append $values (include "gateway.setting" (list $ .)) -}}
{{- end -}}
{{- toJson $values | sha256sum -}}
{{- end }}

{{/* Takes (list CHART'S USER'S), two lists of variables. The user's win. */}}
{{- define "gateway.mergeEnv" -}}
{{- $taken := dict -}}
{{- range last . }}{{ $_ := set $taken .name true }}{{ end -}}
{{- $env := list -}}
{{- range first . }}{{ if not (hasKey $taken .name) }}{{ $env = append $env . }}{{ end }}{{ end -}}
{{- concat $env (last .) | toYaml -}}
{{- end }}

{{/* A variable overrides the config file, so the chart's defaults are left out where that speaks. */}}
{{- define "gateway.env" -}}
- {name: GATEWAY_GRPC_PORT, value: "8081"}
- {name: GATEWAY_METRICS__PORT, value: "8082"}
{{- if .Values.config }}
- {name: GATEWAY_CONFIG, value: /etc/triton-gateway/gateway.yaml}
{{- end }}
{{- $defaults := dict "workers" "2" "shutdown.delay_ms" "5000" }}
{{- if eq .Values.layout "sidecar" }}
  {{- $_ := set $defaults "triton" "127.0.0.1:8001" }}
{{- else if eq .Values.layout "tier" }}
  {{- $_ := set $defaults "triton" (printf "%s:8001" (include "triton.name" .)) }}
{{- end }}
{{- if ne .Values.layout "sidecar" }}
  {{- /* All gateways see the same models, so one bad model would make them all unready. */}}
  {{- $_ := merge $defaults (dict "health.required_models" "any" "shm.mode" "off") }}
{{- end }}
{{- range $name, $value := $defaults }}
{{- if not (include "gateway.setting" (list $ $name)) }}
- {name: GATEWAY_{{ $name | replace "." "__" | upper }}, value: {{ quote $value }}}
{{- end }}
{{- end }}
{{- if include "triton.scalesToZero" . }}
- {name: GATEWAY_SCALE_TO_ZERO, value: "true"}
{{- end }}
{{- if .Values.valkey.enabled }}
- {{ include "valkey.password" . }}
- {name: GATEWAY_STORE, value: "redis://:$(VALKEY_PASSWORD)@{{ include "valkey.name" . }}:6379"}
{{- end }}
{{- end }}

{{- define "valkey.password" -}}
{name: VALKEY_PASSWORD, valueFrom: {secretKeyRef: {name: {{ .Values.valkey.existingSecret | default (include "valkey.name" .) | quote }}, key: password}}}
{{- end }}

{{- define "triton.scalesToZero" -}}
{{- if and (ne .Values.autoscaling.mode "none") (not (int .Values.autoscaling.minReplicas)) }}true{{ end -}}
{{- end }}

{{/* The gateway's delay and drain, then 5 s for its clean-up and 35 s for a Triton beside it. */}}
{{- define "gateway.gracePeriod" -}}
{{- $delay := include "gateway.setting" (list . "shutdown.delay_ms") | default "5000" -}}
{{- $drain := include "gateway.setting" (list . "shutdown.timeout_ms") | default "25000" -}}
{{- divf (addf (replace "_" "" $delay) (replace "_" "" $drain)) 1000 | ceil | int | add 40 -}}
{{- end }}

{{/* Takes (list PATH VALUE). Helm reads every number as a float, and a bare Y, N, on or off as a boolean. */}}
{{- define "gateway.refuseChanged" -}}
{{- $path := first . }}
{{- $value := last . }}
{{- if kindIs "map" $value }}
  {{- range $key, $each := $value }}
    {{- if has $key (list "true" "false") }}
      {{- fail (printf "Helm has read a name in %s, such as Y, N, on or off, as %s; put it in quotes, or give config as text" $path $key) }}
    {{- end }}
    {{- include "gateway.refuseChanged" (list (printf "%s.%s" $path $key) $each) }}
  {{- end }}
{{- else if kindIs "slice" $value }}
  {{- range $value }}{{ include "gateway.refuseChanged" (list $path .) }}{{ end }}
{{- else if kindIs "float64" $value }}
  {{- if or (ge $value 9007199254740992.0) (le $value -9007199254740992.0) }}
    {{- fail (printf "Helm may have rounded the large number in %s; put it in quotes, or give config as text" $path) }}
  {{- end }}
{{- end }}
{{- end }}
