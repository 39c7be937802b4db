{{- /* Renders nothing. It refuses values that would leak, or would install and then not work. */}}
{{- $config := include "gateway.configText" . | fromYaml }}
{{- $scaling := .Values.autoscaling }}
{{- $triton := .Values.triton }}
{{- $layout := .Values.layout }}
{{- $variables := "" }}
{{- range .Values.gateway.env }}{{ $variables = printf "%s %s " $variables .name }}{{ end }}

{{- if not (regexMatch `^[a-z][-a-z0-9]*$` (include "gateway.name" .)) }}
  {{- fail (printf "the release's name %s does not suit a Service, which begins with a letter and has no dot; choose another, or set fullnameOverride" .Release.Name) }}
{{- end }}

{{- /* The config */}}
{{- with $config.Error }}{{ fail (printf "config is not a map of settings in YAML: %s" .) }}{{ end }}
{{- if kindIs "map" .Values.config }}{{ include "gateway.refuseChanged" (list "config" .Values.config) }}{{ end }}
{{- range $name, $allowed := dict "port" (list "8080") "grpc_port" (list "8081") "metrics.port" (list "8082") "host" (list "0.0.0.0" "::" "[::]") }}
  {{- if not (has (include "gateway.setting" (list $ $name)) (append $allowed "")) }}
    {{- fail (printf "config.%s must be %s, which the Services and probes use; remove it" $name (first $allowed)) }}
  {{- end }}
{{- end }}
{{- with regexFind ` GATEWAY_(PORT|GRPC_PORT|METRICS__PORT|TLS|TLS__CERT_FILE) ` (upper $variables) }}
  {{- fail (printf "the probes and Services would not follow %s; remove it from gateway.env, and use config" (trim .)) }}
{{- end }}
{{- if and $config.triton (ne $layout "external") }}
  {{- fail "config.triton is set, but this layout runs its own Triton; remove it, or set layout=external" }}
{{- else if and (eq $layout "external") (not $config.triton) (not (contains " GATEWAY_TRITON " $variables)) }}
  {{- fail "layout=external runs no Triton; give yours as config.triton, such as [triton.ml:8001]" }}
{{- end }}
{{- with include "gateway.setting" (list . "capture.dir") }}
  {{- $dir := printf "%s/" (clean .) }}
  {{- $mounted := false }}
  {{- range $.Values.gateway.volumeMounts }}
    {{- if and (hasPrefix (printf "%s/" (clean .mountPath)) $dir) (not .readOnly) }}{{ $mounted = true }}{{ end }}
  {{- end }}
  {{- if not $mounted }}
    {{- fail "config.capture.dir is on no volume; mount one there with gateway.volumes and gateway.volumeMounts" }}
  {{- end }}
{{- end }}

{{- /* Tokens. Neither the order of a map nor the spelling of its numbers reaches a template. */}}
{{- $withClaims := list }}
{{- if kindIs "map" .Values.config }}
  {{- range $name, $tenant := .Values.config.tenants }}
    {{- range $claim, $value := ($tenant | default dict).claims }}
      {{- $withClaims = append $withClaims $name | uniq }}
      {{- if has (kindOf $value) (list "bool" "float64") }}
        {{- fail (printf "Helm may have changed config.tenants.%s.claims.%s, as it reads NO as false and 010 as 8; put it in quotes" $name $claim) }}
      {{- end }}
    {{- end }}
  {{- end }}
{{- else if .Values.tenantOrder }}
  {{- fail "tenantOrder is only for a config that is a map, since text keeps its own order; remove it" }}
{{- end }}
{{- if and (or .Values.tenantOrder (gt (len $withClaims) 1)) (ne (deepCopy .Values.tenantOrder | sortAlpha | toJson) (toJson $withClaims)) }}
  {{- fail (printf "a token goes to the first tenant whose claims it has, but Helm sorts config.tenants; list exactly those with claims (%s) in tenantOrder, in the order that you mean" (join ", " $withClaims | default "none")) }}
{{- end }}

{{- /* Secrets */}}
{{- if $config.triton_metadata }}
  {{- fail "config.triton_metadata would be in a ConfigMap; set GATEWAY_TRITON_METADATA in gateway.env, from a Secret" }}
{{- end }}
{{- range list "store" "rate_limit_store" }}
  {{- if regexMatch `://.*(@|password=)` (include "gateway.setting" (list $ .)) }}
    {{- fail (printf "the password in config.%s would be in a ConfigMap; set GATEWAY_%s in gateway.env, from a Secret" . (upper .)) }}
  {{- end }}
{{- end }}
{{- $keysFiles := list (include "gateway.setting" (list . "auth.api_keys_file")) }}
{{- $admin := false }}
{{- range $config.tenants }}
  {{- $keysFiles = append $keysFiles (. | default dict).keys_file }}
  {{- if (. | default dict).admin }}{{ $admin = true }}{{ end }}
{{- end }}
{{- $tlsKeys := list (include "gateway.setting" (list . "tls.key_file")) (include "gateway.setting" (list . "triton_tls.key_file")) }}
{{- $secretFiles := concat $keysFiles $tlsKeys | compact }}
{{- range $secretFiles }}
  {{- if hasKey $.Values.files (base .) }}
    {{- fail (printf "files.%s holds keys, and would be in a ConfigMap; put it in a Secret, and name that in keys.secrets" (base .)) }}
  {{- else if not (or $.Values.keys.secrets $.Values.gateway.volumeMounts) }}
    {{- fail (printf "config names the file %s; put it in a Secret, and name that in keys.secrets" .) }}
  {{- end }}
{{- end }}
{{- $loginByVariable := regexMatch ` GATEWAY_(AUTH|TENANTS\S*KEYS_FILE)` $variables }}
{{- $login := or (compact $keysFiles) (include "gateway.setting" (list . "auth.oidc")) $loginByVariable }}
{{- if and .Values.keys.secrets (not (or $login $secretFiles (include "gateway.setting" (list . "triton_tls")))) }}
  {{- fail "config names no file of keys.secrets, so everyone would be let in; set config.auth.api_keys_file, or a tenant's keys_file" }}
{{- end }}
{{- if and (not $login) $admin }}
  {{- fail "with no keys and no OIDC, everyone would be an admin; set config.auth, or that tenant's keys_file" }}
{{- end }}
{{- if and (not $login) (ne .Values.service.type "ClusterIP") }}
  {{- fail (printf "service.type=%s would open the models to everyone; set config.auth.oidc, or a keys file" .Values.service.type) }}
{{- end }}

{{- /* The store */}}
{{- $ownStore := or $config.store (contains " GATEWAY_STORE " $variables) }}
{{- if and .Values.valkey.enabled $ownStore }}
  {{- fail "valkey.enabled sets the store, and so does config.store or GATEWAY_STORE; keep one" }}
{{- else if not (or .Values.valkey.enabled $ownStore) }}
  {{- $cure := "set valkey.enabled=true, or GATEWAY_STORE in gateway.env" }}
  {{- $several := or .Values.gateway.autoscaling.enabled (gt (int .Values.gateway.replicas) 1) }}
  {{- if eq $layout "sidecar" }}{{ $several = or (ne $scaling.mode "none") (gt (int $triton.replicas) 1) }}{{ end }}
  {{- $onDemand := include "gateway.setting" (list . "loading.on_demand") }}
  {{- if $config.rollouts }}
    {{- fail (printf "config.rollouts needs a store; %s" $cure) }}
  {{- else if and $several $onDemand (ne $layout "sidecar") }}
    {{- fail (printf "with no store, gateways that load on demand evict each other's models; %s" $cure) }}
  {{- else if and $several $admin (or $onDemand (regexMatch `(?i)--model-control-mode[= ]explicit` (join " " $triton.args))) }}
    {{- fail (printf "with no store, only one gateway knows of an admin's load or unload; %s" $cure) }}
  {{- end }}
{{- end }}

{{- /* Triton */}}
{{- if and (int $triton.gpus) (not $triton.image) }}
  {{- fail "the default Triton image uses no GPU; set triton.image, such as nvcr.io/nvidia/tritonserver:25.08-py3" }}
{{- end }}
{{- if and $triton.image (not (or $triton.repository.volume $triton.repository.path $triton.command)) }}
  {{- fail "triton.image needs your models; set triton.repository.volume or triton.repository.path" }}
{{- end }}

{{- /* Autoscaling */}}
{{- if ne $scaling.mode "none" }}
  {{- if eq $layout "external" }}
    {{- fail "layout=external has no Triton to scale; set autoscaling.mode=none" }}
  {{- else if gt (int $scaling.minReplicas) (int $scaling.maxReplicas) }}
    {{- fail "autoscaling.minReplicas is above autoscaling.maxReplicas; lower it" }}
  {{- else if and (include "triton.scalesToZero" .) (eq $layout "sidecar") }}
    {{- fail "autoscaling.minReplicas=0 would leave no gateway to see a request; set layout=tier" }}
  {{- else if and (include "triton.scalesToZero" .) (eq $scaling.mode "hpa") }}
    {{- fail "an HPA does not scale to zero; set autoscaling.mode=keda, or raise autoscaling.minReplicas" }}
  {{- else if and (eq $scaling.mode "keda") (not $scaling.keda.prometheus) }}
    {{- fail "KEDA reads the demand from Prometheus; set autoscaling.keda.prometheus to its URL" }}
  {{- end }}
{{- end }}
{{- if and .Values.gateway.autoscaling.enabled (eq $layout "sidecar") }}
  {{- fail "in layout=sidecar the gateways scale with their Tritons; set autoscaling.mode, and not gateway.autoscaling" }}
{{- else if and .Values.gateway.autoscaling.enabled (gt (int .Values.gateway.replicas) (int .Values.gateway.autoscaling.maxReplicas)) }}
  {{- fail "gateway.replicas is above gateway.autoscaling.maxReplicas; lower it" }}
{{- end }}
