global:
  scrape_interval: 5s

scrape_configs:
  - job_name: encoderq
    # Every worker of the compose file answers to this name, however many there are.
    dns_sd_configs:
      - names: [workers]
        type: A
        port: 9400
  - job_name: encoderq-gateway
    dns_sd_configs:
      - names: [gateway]
        type: A
        port: 8080
