{{- $name := include "triton.name" . }}
{{- $tier := eq .Values.layout "tier" }}
{{- if $tier }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "gateway.metadata" (list . $name "triton") | nindent 2 }}
spec:
  {{- include "triton.rollout" . | nindent 2 }}
  selector:
    matchLabels:
      {{- include "gateway.labels" (list . "triton") | nindent 6 }}
  template:
    {{- include "gateway.podTemplate" (list . "triton" .Values.triton.pod) | nindent 4 }}
      terminationGracePeriodSeconds: 95
      containers:
        - {{ include "triton.container" . | indent 10 | trim }}
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 8001}
            - {name: metrics, containerPort: 8002}
          startupProbe:
            httpGet: {path: /v2/health/ready, port: http}
            {{- include "triton.startupTimes" . | nindent 12 }}
          # Not /v2/health/ready: the gateways check each model, and route around a bad one.
          readinessProbe:
            httpGet: {path: /v2/health/live, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /v2/health/live, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
          lifecycle:
            # Keep serving until DNS caches have dropped the pod (30 s) and its requests end.
            preStop:
              exec: {command: [sleep, "60"]}
      volumes:
        {{- include "triton.volumes" . | nindent 8 }}
---
{{ include "gateway.disruptionBudget" (list . $name "triton") }}
---
{{- end }}
{{- if ne .Values.layout "external" }}
apiVersion: v1
kind: Service
metadata:
  {{- include "gateway.metadata" (list . $name "triton") | nindent 2 }}
spec:
  clusterIP: None # the name resolves to every pod
  selector:
    {{- include "gateway.labels" (list . (ternary "triton" "triton-gateway" $tier)) | nindent 4 }}
  ports:
    {{- if $tier }}
    - {name: grpc, port: 8001}
    {{- end }}
    - {name: metrics, port: 8002}
{{- end }}
