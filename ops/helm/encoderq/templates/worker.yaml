{{- $self := list . "worker" }}
{{- $worker := .Values.worker }}
{{- if not (or $worker.models $worker.allowModels) }}
{{- fail "set worker.models, or worker.allowModels" }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "encoderq.metadata" $self | nindent 2 }}
spec:
  {{- if not .Values.keda.enabled }}
  replicas: {{ $worker.replicas }}
  {{- end }}
  # A further pod would need a further GPU. Requests wait in Redis meanwhile.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  progressDeadlineSeconds: {{ add $worker.startupSeconds 600 }}
  selector:
    matchLabels:
      {{- include "encoderq.labels" $self | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "encoderq.labels" $self | nindent 8 }}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9400"}
    spec:
      {{- include "encoderq.pod" . | nindent 6 }}
      terminationGracePeriodSeconds: {{ add $worker.drainSeconds 15 }}
      nodeSelector: {{ toJson $worker.nodeSelector }}
      tolerations: {{ toJson $worker.tolerations }}
      volumes:
        - name: cache
          {{- /* Helm merges the default into any other kind of volume. */}}
          {{- omit $worker.cache "emptyDir" | default $worker.cache | toYaml | nindent 10 }}
      containers:
        - name: worker
          image: {{ required "set worker.image" $worker.image | quote }}
          command: [encoderq, worker]
          args:
            - --metrics-host=0.0.0.0
            - --metrics-port=9400
            - --drain-s={{ $worker.drainSeconds }}
            {{- if and $worker.resources.limits (index $worker.resources.limits "nvidia.com/gpu") }}
            # Never fall back to the CPU.
            - --backend=tensorrt
            {{- end }}
            {{- range $name, $id := $worker.models }}
            - {{ printf "--model=%s=%s" $name $id | quote }}
            {{- end }}
            {{- range $worker.allowModels }}
            - {{ printf "--allow-model=%s" . | quote }}
            {{- end }}
            {{- range $worker.args }}
            - {{ include "encoderq.word" . }}
            {{- end }}
          {{- include "encoderq.container" . | nindent 10 }}
            {{- range $worker.env }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - {name: metrics, containerPort: 9400}
          volumeMounts:
            - {name: cache, mountPath: /home/encoderq/.cache}
          resources: {{ toJson $worker.resources }}
          # The port opens once the models have been downloaded.
          startupProbe:
            httpGet: {path: /live, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: {{ max 1 (div $worker.startupSeconds 5) }}
          livenessProbe:
            httpGet: {path: /live, port: metrics}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /ready, port: metrics}
            timeoutSeconds: 5
