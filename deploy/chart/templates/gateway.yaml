{{- $name := include "gateway.name" . }}
{{- $gateway := .Values.gateway }}
{{- $sidecar := eq .Values.layout "sidecar" }}
{{- $labels := include "gateway.labels" (list . "triton-gateway") }}
{{- $scheme := ternary "HTTP" "HTTPS" (empty (include "gateway.setting" (list . "tls.cert_file"))) }}
{{- $pod := deepCopy $gateway.pod }}
{{- if $sidecar }}{{ $pod = mergeOverwrite $pod .Values.triton.pod }}{{ end }}
{{- if .Values.config }}
  {{- $_ := mergeOverwrite $pod (dict "annotations" (dict "checksum/config" (include "gateway.restartChecksum" .))) }}
{{- end }}
{{- $hasFiles := or .Values.config .Values.files }}
{{- if $hasFiles }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "gateway.metadata" (list . $name "triton-gateway") | nindent 2 }}
data:
  {{- /* As JSON, which keeps every character, and needs no indentation. */}}
  gateway.yaml: {{ include "gateway.configText" . | toJson }}
  {{- range $file, $text := .Values.files }}
  {{ quote $file }}: {{ toJson $text }}
  {{- end }}
---
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "gateway.metadata" (list . $name "triton-gateway") | nindent 2 }}
spec:
  {{- if $sidecar }}
  {{- include "triton.rollout" . | nindent 2 }}
  {{- else }}
  {{- if not $gateway.autoscaling.enabled }}
  replicas: {{ int $gateway.replicas }}
  {{- end }}
  # Gateways are not ready before a Triton is.
  progressDeadlineSeconds: {{ add (int .Values.triton.startupSeconds) 600 }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  {{- end }}
  selector:
    matchLabels:
      {{- $labels | nindent 6 }}
  template:
    {{- include "gateway.podTemplate" (list . "triton-gateway" $pod) | nindent 4 }}
      terminationGracePeriodSeconds: {{ include "gateway.gracePeriod" . }}
      {{- if $sidecar }}
      initContainers:
        - {{ include "triton.sidecar" . | indent 10 | trim }}
      {{- end }}
      containers:
        - name: gateway
          image: {{ $gateway.image | default (include "gateway.image" (list . "triton-gateway")) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [triton-gateway, serve, --host, {{ include "gateway.setting" (list . "host") | default "0.0.0.0" | quote }}]
          env:
            {{- include "gateway.mergeEnv" (list (include "gateway.env" . | fromYamlArray) $gateway.env) | nindent 12 }}
          {{- with $gateway.envFrom }}
          envFrom:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          ports:
            - {name: http, containerPort: 8080}
            - {name: grpc, containerPort: 8081}
            - {name: metrics, containerPort: 8082}
          startupProbe:
            httpGet: {path: /health/live, port: http, scheme: {{ $scheme }}}
            periodSeconds: 2
            failureThreshold: 30
          readinessProbe:
            httpGet: {path: /health/ready, port: http, scheme: {{ $scheme }}}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 2
          livenessProbe:
            httpGet: {path: /health/live, port: http, scheme: {{ $scheme }}}
            periodSeconds: 10
            timeoutSeconds: 5
          resources:
            {{- toYaml $gateway.resources | nindent 12 }}
          {{- include "gateway.confined" true | nindent 10 }}
          volumeMounts:
            - {name: gateway-tmp, mountPath: /tmp}
            {{- if $sidecar }}
            - {name: shm, mountPath: /dev/shm}
            {{- end }}
            {{- if or $hasFiles .Values.keys.secrets }}
            - {name: gateway-config, mountPath: /etc/triton-gateway, readOnly: true}
            {{- end }}
            {{- with $gateway.volumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - name: gateway-tmp
          emptyDir: {medium: Memory, sizeLimit: 128Mi}
        {{- if or $hasFiles .Values.keys.secrets }}
        # One folder, so that the config names the keys files without a path.
        - name: gateway-config
          projected:
            defaultMode: 288 # 0440
            sources:
              {{- if $hasFiles }}
              - configMap: {name: {{ $name }}}
              {{- end }}
              {{- range .Values.keys.secrets }}
              - secret: {name: {{ quote . }}}
              {{- end }}
        {{- end }}
        {{- if $sidecar }}
        {{- include "triton.volumes" . | nindent 8 }}
        {{- end }}
        {{- with $gateway.volumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "gateway.metadata" (list . $name "triton-gateway") | nindent 2 }}
  {{- with .Values.service.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- $labels | nindent 4 }}
  ports:
    - {name: http, port: 8080, targetPort: http}
    - {name: grpc, port: 8081, targetPort: grpc{{ if eq $scheme "HTTP" }}, appProtocol: kubernetes.io/h2c{{ end }}}
---
# The metrics need no key. They have a Service of their own, as the one above may be made public.
apiVersion: v1
kind: Service
metadata:
  {{- include "gateway.metadata" (list . (printf "%s-metrics" $name) "triton-gateway") | nindent 2 }}
spec:
  clusterIP: None
  selector:
    {{- $labels | nindent 4 }}
  ports:
    - {name: metrics, port: 8082, targetPort: metrics}
---
{{ include "gateway.disruptionBudget" (list . $name "triton-gateway") }}
