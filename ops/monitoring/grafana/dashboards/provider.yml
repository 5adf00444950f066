apiVersion: 1
providers:
  - name: encoderq
    type: file
    options:
      path: /etc/grafana/provisioning/dashboards
