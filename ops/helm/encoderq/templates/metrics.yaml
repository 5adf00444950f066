{{- $self := list . "metrics" }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "encoderq.metadata" $self | nindent 2 }}
spec:
  replicas: 1
  selector:
    matchLabels:
      {{- include "encoderq.labels" $self | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "encoderq.labels" $self | nindent 8 }}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9401"}
    spec:
      {{- include "encoderq.pod" . | nindent 6 }}
      containers:
        - name: metrics
          image: {{ .Values.gateway.image | default .Values.worker.image | quote }}
          command: [encoderq, status]
          args:
            - --metrics-host=0.0.0.0
            - --metrics-port=9401
            {{- range include "encoderq.modelNames" . | fromJsonArray }}
            - {{ printf "--metrics-model=%s" . | quote }}
            {{- end }}
          {{- include "encoderq.container" . | nindent 10 }}
          ports:
            - {name: metrics, containerPort: 9401}
          resources: {{ toJson .Values.metrics.resources }}
          livenessProbe:
            httpGet: {path: /live, port: metrics}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /live, port: metrics}
            timeoutSeconds: 5
---
apiVersion: v1
kind: Service
metadata:
  {{- include "encoderq.metadata" $self | nindent 2 }}
spec:
  selector:
    {{- include "encoderq.labels" $self | nindent 4 }}
  ports:
    - {name: metrics, port: 9401, targetPort: metrics}
