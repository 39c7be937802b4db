{{- define "triton.resources" -}}
{{- $resources := deepCopy .Values.triton.resources -}}
{{- with int .Values.triton.gpus -}}
  {{- $_ := mergeOverwrite $resources (dict "limits" (dict "nvidia.com/gpu" .)) -}}
{{- end -}}
{{- toYaml $resources -}}
{{- end }}

{{/* The fields of a Deployment whose pods hold a Triton. */}}
{{- define "triton.rollout" -}}
{{- $update := dict "maxUnavailable" 0 "maxSurge" 1 -}}
{{- range keys ((include "triton.resources" . | fromYaml).limits | default dict) -}}
  {{- /* A device, such as a GPU or a slice of one. A new pod may have to wait for an old one's. */ -}}
  {{- if contains "/" . }}{{ $update = dict "maxUnavailable" 1 "maxSurge" 0 }}{{ end -}}
{{- end -}}
{{- if eq .Values.autoscaling.mode "none" -}}
replicas: {{ int .Values.triton.replicas }}
{{ end -}}
# Time to start, and the usual ten minutes to be scheduled and to pull the image.
progressDeadlineSeconds: {{ add (int .Values.triton.startupSeconds) 600 }}
strategy:
  rollingUpdate:
    {{- .Values.triton.rollingUpdate | default $update | toYaml | nindent 4 }}
{{- end }}

{{- define "triton.command" -}}
{{- $triton := .Values.triton -}}
{{- $sidecar := eq .Values.layout "sidecar" -}}
{{- /* In the sidecar only the metrics are reachable from outside, so nobody can bypass the gateway. */ -}}
{{- $host := ternary "127.0.0.1" "0.0.0.0" $sidecar -}}
{{- $flags := ternary (list "--metrics-address=0.0.0.0") list $sidecar -}}
{{- if and (include "gateway.setting" (list . "loading.on_demand")) (not (contains "--model-control-mode" (join " " $triton.args))) -}}
  {{- $flags = append $flags "--model-control-mode=explicit" -}}
{{- end -}}
{{- $flags = concat $flags $triton.args -}}
{{- $repository := $triton.repository.path | default (ternary "" "/models" (empty $triton.repository.volume)) -}}
{{- if $triton.command -}}
  {{- toYaml $triton.command -}}
{{- else if $triton.image -}}
  {{- concat (list "bash" "-c" (.Files.Get "files/start-triton") "start-triton" $repository $host) $flags | toYaml -}}
{{- else -}}
  {{- $command := compact (list "triton-gateway" "triton" $repository "--host" $host) -}}
  {{- concat $command (ternary list (prepend $flags "--") (empty $flags)) | toYaml -}}
{{- end -}}
{{- end }}

{{/* What Triton's container has in both layouts. */}}
{{- define "triton.container" -}}
{{- $triton := .Values.triton -}}
name: triton
image: {{ $triton.image | default (include "gateway.image" (list . "triton-gateway-triton")) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
command:
  {{- include "triton.command" . | nindent 2 }}
{{- $env := list }}
{{- if $triton.image }}
  {{- /* NVIDIA's images have neither a home nor a name for this user, and PyTorch asks for both. */}}
  {{- range $name, $value := dict "HOME" "/tmp" "USER" "triton" "HF_HOME" "/var/cache/huggingface" "XDG_CACHE_HOME" "/var/cache/huggingface/other" }}
    {{- $env = append $env (dict "name" $name "value" $value) }}
  {{- end }}
{{- end }}
{{- if or $env $triton.env }}
env:
  {{- include "gateway.mergeEnv" (list $env $triton.env) | nindent 2 }}
{{- end }}
{{- with $triton.envFrom }}
envFrom:
  {{- toYaml . | nindent 2 }}
{{- end }}
resources:
  {{- include "triton.resources" . | nindent 2 }}
{{ include "gateway.confined" $triton.readOnlyRootFilesystem }}
volumeMounts:
  - {name: shm, mountPath: /dev/shm}
  - {name: triton-tmp, mountPath: /tmp}
  - {name: weights, mountPath: /var/cache/huggingface}
  {{- if $triton.repository.volume }}
  - {name: models, mountPath: /models, readOnly: true}
  {{- end }}
  {{- with $triton.volumeMounts }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end }}

{{- define "triton.startupTimes" -}}
periodSeconds: 5
timeoutSeconds: 5
failureThreshold: {{ div (add (int .Values.triton.startupSeconds) 4) 5 }}
{{- end }}

{{- define "triton.volumes" -}}
- name: shm
  emptyDir: {medium: Memory, sizeLimit: {{ toJson .Values.triton.shmSize }}}
- {name: triton-tmp, emptyDir: {}}
- name: weights
  {{- .Values.triton.cache | default (dict "emptyDir" dict) | toYaml | nindent 2 }}
{{- with .Values.triton.repository.volume }}
- name: models
  {{- $volume := deepCopy . }}
  {{- /* Or the kubelet would give the models to fsGroup, and let it write them. A read-only mount does not stop that. */}}
  {{- range pick $volume "persistentVolumeClaim" "csi" }}
    {{- if not (hasKey . "readOnly") }}{{ $_ := set . "readOnly" true }}{{ end }}
  {{- end }}
  {{- toYaml $volume | nindent 2 }}
{{- end }}
{{- with .Values.triton.volumes }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{- define "triton.sidecar" -}}
{{ include "triton.container" . }}
# An init container that keeps running starts before the gateway, and gets its SIGTERM
# only once the gateway has drained and exited.
restartPolicy: Always
ports:
  - {name: triton-metrics, containerPort: 8002}
startupProbe:
  exec:
    command:
      - python3
      - -c
      - import urllib.request as r; r.build_opener(r.ProxyHandler({})).open("http://127.0.0.1:8000/v2/health/ready")
  {{- include "triton.startupTimes" . | nindent 2 }}
# Not httpGet, which would also fail, and restart Triton, whenever the gateway is down.
livenessProbe:
  exec:
    command:
      - python3
      - -c
      - |
        import http.client, sys
        try:
            {{- if include "gateway.setting" (list . "tls.cert_file") }}
            import ssl
            unverified = ssl._create_unverified_context()  # the certificate does not name loopback
            gateway = http.client.HTTPSConnection("127.0.0.1:8080", timeout=2, context=unverified)
            {{- else }}
            gateway = http.client.HTTPConnection("127.0.0.1:8080", timeout=2)
            {{- end }}
            gateway.request("GET", "/health/triton")
            sys.exit(gateway.getresponse().status == 503)
        except Exception:
            sys.exit(0)
  periodSeconds: 5
  timeoutSeconds: 10
  failureThreshold: 2
  terminationGracePeriodSeconds: 5 # a hung Triton takes a minute to obey SIGTERM
{{- end }}
