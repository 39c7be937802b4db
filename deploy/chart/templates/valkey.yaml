{{- if .Values.valkey.enabled }}
{{- $name := include "valkey.name" . }}
{{- $valkey := .Values.valkey }}
{{- if not $valkey.existingSecret }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "gateway.metadata" (list . $name "valkey") | nindent 2 }}
data:
  {{- /* An upgrade keeps the password. */}}
  password: {{ lookup "v1" "Secret" .Release.Namespace $name | dig "data" "password" (randAlphaNum 32 | b64enc) }}
---
{{- end }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "gateway.metadata" (list . $name "valkey") | nindent 2 }}
spec:
  serviceName: {{ $name }}
  replicas: 1 # the gateways serve on while it is away
  selector:
    matchLabels:
      {{- include "gateway.labels" (list . "valkey") | nindent 6 }}
  template:
    {{- include "gateway.podTemplate" (list . "valkey" $valkey.pod) | nindent 4 }}
      containers:
        - name: valkey
          image: {{ quote $valkey.image }}
          command: [valkey-server, --dir, /data, --appendonly, "yes", --requirepass, $(VALKEY_PASSWORD)]
          env:
            - {{ include "valkey.password" . }}
          ports:
            - {name: redis, containerPort: 6379}
          readinessProbe:
            tcpSocket: {port: redis}
            periodSeconds: 2
          resources:
            {{- toYaml $valkey.resources | nindent 12 }}
          {{- include "gateway.confined" true | nindent 10 }}
          volumeMounts:
            - {name: data, mountPath: /data}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $valkey.storageClassName }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ toJson $valkey.storage }}}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "gateway.metadata" (list . $name "valkey") | nindent 2 }}
spec:
  selector:
    {{- include "gateway.labels" (list . "valkey") | nindent 4 }}
  ports:
    - {name: redis, port: 6379}
{{- end }}
