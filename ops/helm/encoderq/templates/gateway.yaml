{{- $self := list . "gateway" }}
{{- $gateway := .Values.gateway }}
{{- if $gateway.enabled }}
{{- if not (or $gateway.apiKeysSecret $gateway.allowAnonymous) }}
{{- fail "set gateway.apiKeysSecret, or else gateway.allowAnonymous" }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "encoderq.metadata" $self | nindent 2 }}
spec:
  replicas: {{ $gateway.replicas }}
  selector:
    matchLabels:
      {{- include "encoderq.labels" $self | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "encoderq.labels" $self | nindent 8 }}
    spec:
      {{- include "encoderq.pod" . | nindent 6 }}
      terminationGracePeriodSeconds: {{ add $gateway.drainSeconds 15 }}
      {{- with $gateway.apiKeysSecret }}
      volumes:
        - {name: keys, secret: {secretName: {{ quote . }}}}
      {{- end }}
      containers:
        - name: gateway
          image: {{ required "set gateway.image" $gateway.image | quote }}
          command: [encoderq, gateway]
          args:
            - --host=0.0.0.0
            - --port=8080
            - --drain-s={{ $gateway.drainSeconds }}
            - {{ empty $gateway.apiKeysSecret | ternary "--allow-anonymous" "--api-keys=/etc/encoderq/keys" }}
            {{- range $gateway.args }}
            - {{ include "encoderq.word" . }}
            {{- end }}
          {{- include "encoderq.container" . | nindent 10 }}
          ports:
            - {name: http, containerPort: 8080}
          {{- if $gateway.apiKeysSecret }}
          volumeMounts:
            - {name: keys, mountPath: /etc/encoderq, readOnly: true}
          {{- end }}
          resources: {{ toJson $gateway.resources }}
          # Not /health, which fails while no worker is up. Only a request would start one.
          readinessProbe:
            tcpSocket: {port: http}
          lifecycle:
            # Until the Service has stopped sending to this pod.
            preStop: {sleep: {seconds: 5}}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "encoderq.metadata" $self | nindent 2 }}
spec:
  selector:
    {{- include "encoderq.labels" $self | nindent 4 }}
  ports:
    - {name: http, port: 8080, targetPort: http}
{{- end }}
