"""Statistics, Prometheus metrics, health checks and traces."""
