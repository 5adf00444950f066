{{/* These take a list of the root context and a component's name. */}}

{{- define "encoderq.name" -}}
{{ (index . 0).Release.Name | trunc 54 | trimSuffix "-" }}-{{ index . 1 }}
{{- end }}

{{- define "encoderq.labels" -}}
app.kubernetes.io/name: encoderq
app.kubernetes.io/instance: {{ (index . 0).Release.Name | quote }}
app.kubernetes.io/component: {{ index . 1 }}
{{- end }}

{{- define "encoderq.metadata" -}}
name: {{ include "encoderq.name" . }}
labels:
  {{- include "encoderq.labels" . | nindent 2 }}
{{- end }}

{{/* These take the root context. */}}

{{- define "encoderq.pod" -}}
automountServiceAccountToken: false
# Kubernetes would set variables such as ENCODERQ_METRICS_PORT, which are also our flags.
enableServiceLinks: false
securityContext: {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000, seccompProfile: {type: RuntimeDefault}}
imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
{{- end }}

{{- define "encoderq.container" -}}
securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
env:
  - name: ENCODERQ_REDIS
    {{- with .Values.redis.existingSecret }}
    valueFrom: {secretKeyRef: {name: {{ quote . }}, key: url}}
    {{- else }}
    value: {{ required "set redis.existingSecret or redis.url" .Values.redis.url | quote }}
    {{- end }}
{{- end }}

{{/* As a JSON list. */}}
{{- define "encoderq.modelNames" -}}
{{ concat (keys .Values.worker.models) .Values.keda.moreModels | sortAlpha | uniq | toJson }}
{{- end }}

{{/* One word of a command. Helm reads any number as a float, and would write a million as 1e+06. */}}
{{- define "encoderq.word" -}}
{{ ternary . (toJson .) (kindIs "string" .) | quote }}
{{- end }}
