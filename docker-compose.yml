# docker compose up --build, then open http://127.0.0.1:3000. The default password is for trying it out only.
name: pgweir

services:
  postgres:
    image: postgres:18
    command: [postgres, -c, max_connections=40]
    environment:
      POSTGRES_USER: app
      POSTGRES_PASSWORD: ${APP_PASSWORD:-example}
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=app]
      interval: 2s
      retries: 30

  pgweir:
    build: &build .
    environment:
      PGWEIR_URL: postgresql://app:${APP_PASSWORD:-example}@postgres/app
      PGWEIR_STATS_USERS: app
    ports: ["127.0.0.1:6432:6432"]
    read_only: true
    cap_drop: [ALL]
    stop_grace_period: 30s
    depends_on:
      postgres: {condition: service_healthy}

  # 12 processes with 5 connections each, which the server alone could not take.
  load:
    build: *build
    entrypoint: [python, -m, pgweir.demo.load, "12"]
    command: []
    environment:
      DATABASE_URL: postgresql://app:${APP_PASSWORD:-example}@pgweir:6432/app
    init: true
    restart: on-failure
    healthcheck: {disable: true}
    depends_on:
      pgweir: {condition: service_healthy}

  prometheus:
    image: prom/prometheus:v3.5.0
    volumes: ["./config/prometheus:/etc/prometheus:ro"]
    ports: ["127.0.0.1:9090:9090"]

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/pgweir.json
    volumes:
      - ./config/grafana/dashboard.json:/etc/grafana/dashboards/pgweir.json:ro
      - ./config/grafana/dashboard-provider.yml:/etc/grafana/provisioning/dashboards/pgweir.yml:ro
      - ./config/grafana/datasource.yml:/etc/grafana/provisioning/datasources/prometheus.yml:ro
    ports: ["127.0.0.1:3000:3000"]
    depends_on: [prometheus]
