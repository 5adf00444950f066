# With FLOWER_PASSWORD set:
#   docker compose up                              Redis, a GPU worker, the gateway and Flower
#   docker compose up worker-cpu gateway flower    the same without a GPU
#   docker compose --profile monitoring up         adds Prometheus and Grafana
name: encoderq

x-worker: &worker
  command: [encoderq, worker]
  depends_on:
    redis: {condition: service_healthy}
  restart: unless-stopped
  # Longer than --drain-s.
  stop_grace_period: 20s
  volumes: ["cache:/home/encoderq/.cache"]
  networks:
    default: {aliases: [workers]}
  healthcheck:
    test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:9400/ready')"]
    interval: 10s
    # The first start downloads the model and builds its engines.
    start_period: 10m

x-worker-environment: &worker-environment
  ENCODERQ_REDIS: redis://redis:6379/0
  ENCODERQ_MODEL: ${ENCODERQ_MODEL:-sentence-transformers/all-MiniLM-L6-v2}
  ENCODERQ_METRICS_HOST: 0.0.0.0
  ENCODERQ_METRICS_PORT: 9400
  HF_TOKEN:

services:
  redis:
    image: redis:7.2
    command:
      - redis-server
      - --appendonly
      - "yes"
      # `always` also keeps the last second's requests through a power cut, at a cost in speed.
      - --appendfsync
      - ${REDIS_APPENDFSYNC:-everysec}
      - --maxmemory-policy
      - noeviction
    ports: ["127.0.0.1:6379:6379"]
    volumes: ["redis:/data"]
    restart: unless-stopped
    healthcheck:
      test: [CMD-SHELL, "redis-cli ping | grep -q PONG"]
      interval: 2s
      start_period: 1m

  worker:
    <<: *worker
    build: {context: ., dockerfile: ops/docker/Dockerfile, target: gpu}
    environment:
      <<: *worker-environment
      ENCODERQ_BACKEND: tensorrt
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: 1, capabilities: [gpu]}

  worker-cpu:
    <<: *worker
    profiles: [cpu]
    build: {context: ., dockerfile: ops/docker/Dockerfile, target: cpu}
    environment:
      <<: *worker-environment
      ENCODERQ_BACKEND: cpu

  gateway:
    build: {context: ., dockerfile: ops/docker/Dockerfile, target: gateway}
    # It has no keys, so its port is published on loopback alone, as Redis's is.
    command: [encoderq, gateway, --allow-anonymous]
    environment:
      ENCODERQ_REDIS: redis://redis:6379/0
      ENCODERQ_HTTP_HOST: 0.0.0.0
    ports: ["127.0.0.1:8080:8080"]
    depends_on:
      redis: {condition: service_healthy}
    restart: unless-stopped
    # Longer than --drain-s.
    stop_grace_period: 40s

  flower:
    build: {context: ., dockerfile: ops/docker/Dockerfile, target: flower}
    command: [celery, -A, encoderq.celery, flower]
    environment:
      ENCODERQ_REDIS: redis://redis:6379/0
      FLOWER_BASIC_AUTH: admin:${FLOWER_PASSWORD:?choose a password for Flower's user admin}
    ports: ["127.0.0.1:5555:5555"]
    depends_on:
      redis: {condition: service_healthy}
    restart: unless-stopped

  prometheus:
    profiles: [monitoring]
    image: prom/prometheus:v3.5.0
    volumes:
      - ./ops/monitoring/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - prometheus:/prometheus
    ports: ["127.0.0.1:9090:9090"]
    restart: unless-stopped

  grafana:
    profiles: [monitoring]
    image: grafana/grafana:12.1.0
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:-${FLOWER_PASSWORD:-}}
    volumes: ["./ops/monitoring/grafana:/etc/grafana/provisioning:ro"]
    ports: ["127.0.0.1:3000:3000"]
    depends_on: [prometheus]
    restart: unless-stopped

volumes:
  cache:
  prometheus:
  redis:
