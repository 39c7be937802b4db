{{/* Takes (list $ PART POD), where POD is a value such as `triton.pod`. Ends inside `spec`. */}}
{{- define "gateway.podTemplate" -}}
{{- $root := first . }}
{{- $pod := last . }}
{{- $labels := include "gateway.labels" (list $root (index . 1)) | fromYaml -}}
metadata:
  labels:
    {{- merge (deepCopy $labels) ($pod.labels | default dict) | toYaml | nindent 4 }}
  {{- with $pod.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  automountServiceAccountToken: false
  enableServiceLinks: false
  securityContext:
    runAsNonRoot: true
    runAsUser: 10001
    runAsGroup: 10001
    fsGroup: 10001 # which lets the gateway read its Secrets
    fsGroupChangePolicy: OnRootMismatch # or each start would walk every file of a volume
    seccompProfile: {type: RuntimeDefault}
  topologySpreadConstraints:
    - maxSkew: 1
      topologyKey: kubernetes.io/hostname
      whenUnsatisfiable: ScheduleAnyway
      labelSelector:
        matchLabels:
          {{- toYaml $labels | nindent 10 }}
  {{- with $root.Values.image.pullSecrets }}
  imagePullSecrets:
    {{- range . }}
    - name: {{ quote . }}
    {{- end }}
  {{- end }}
  {{- with omit $pod "labels" "annotations" }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end }}

{{/* Takes whether the root file system is read-only. */}}
{{- define "gateway.confined" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: {{ . }}
  capabilities: {drop: [ALL]}
{{- end }}

{{/* Takes (list $ NAME PART). */}}
{{- define "gateway.disruptionBudget" -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "gateway.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "gateway.labels" (list (first .) (last .)) | nindent 6 }}
{{- end }}
