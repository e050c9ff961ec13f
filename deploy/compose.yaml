# Shardgate, two shards, Prometheus and Grafana on one machine. Nothing here asks for a login, so the
# ports are published on loopback alone.
name: shardgate

services:
  shardgate:
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    environment:
      SHARDGATE_SHARD: "shard0:27017 shard1:27017"
    ports: ["127.0.0.1:27017:27017"]
    volumes: ["catalog:/var/lib/shardgate"]
    depends_on: [shard0, shard1]
    stop_grace_period: 45s

  shard0:
    image: mongo:8.0
    volumes: ["shard0:/data/db"]

  shard1:
    image: mongo:8.0
    volumes: ["shard1:/data/db"]

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ../grafana/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ../grafana/alerts.yml:/etc/prometheus/alerts.yml:ro
      - ./targets.yml:/etc/prometheus/targets.yml:ro
      - metrics:/prometheus

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      PROMETHEUS_URL: http://prometheus:9090
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ../grafana/provisioning:/etc/grafana/provisioning:ro
      - ../grafana/dashboards:/var/lib/grafana/dashboards:ro
    depends_on: [prometheus]

volumes:
  catalog:
  shard0:
  shard1:
  metrics:
