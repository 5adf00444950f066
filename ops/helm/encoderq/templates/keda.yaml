{{- $keda := .Values.keda }}
{{- if $keda.enabled }}
{{- $models := include "encoderq.modelNames" . | fromJsonArray }}
{{- if not $models }}
{{- fail "KEDA needs a name to scale by: set worker.models or keda.moreModels" }}
{{- end }}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  {{- include "encoderq.metadata" (list . "worker") | nindent 2 }}
spec:
  scaleTargetRef:
    name: {{ include "encoderq.name" (list . "worker") }}
  minReplicaCount: {{ $keda.minReplicas }}
  maxReplicaCount: {{ $keda.maxReplicas }}
  pollingInterval: 5
  cooldownPeriod: {{ $keda.cooldownSeconds }}
  # The gateway takes requests for a model only once some worker has served it.
  initialCooldownPeriod: {{ .Values.worker.startupSeconds }}
  triggers:
    {{- range $models }}
    - type: metrics-api
      metadata:
        url: http://{{ include "encoderq.name" (list $ "metrics") }}.{{ $.Release.Namespace }}.svc:9401/metrics
        format: prometheus
        valueLocation: {{ printf "encoderq_backlog{model=%q}" . | quote }}
        targetValue: {{ int $keda.backlogPerWorker | quote }}
    {{- end }}
{{- end }}
