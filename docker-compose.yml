# The whole pipeline on one machine. Make .env as .env.example says, then:
#   docker compose up --build --wait
#   docker compose --profile monitoring up --wait
name: fanline

x-settings: &settings
  FANLINE_DATABASE_URL: postgresql://fanline:${POSTGRES_PASSWORD}@postgres:5432/fanline
  FANLINE_AMQP_URL: amqp://fanline:${RABBITMQ_PASSWORD}@rabbitmq:5672/%2F
  FANLINE_MANAGEMENT_URL: http://fanline:${RABBITMQ_PASSWORD}@rabbitmq:15672
  FANLINE_REDIS_URL: redis://:${REDIS_PASSWORD}@redis:6379/0
  FANLINE_ADMIN_TOKEN: ${FANLINE_ADMIN_TOKEN:?Set it in .env, as .env.example shows.}

x-logging: &logging
  driver: json-file
  options: { max-size: 20m, max-file: "3" }

x-service: &service
  restart: unless-stopped
  logging: *logging

x-fanline: &fanline
  image: ${FANLINE_IMAGE:-fanline:local}
  pull_policy: never
  env_file: [{ path: .env, required: false }]
  environment: *settings
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: [no-new-privileges]
  logging: *logging

x-timing: &timing
  interval: 10s
  timeout: 10s
  retries: 3
  start_period: 180s

x-process: &process
  <<: [*fanline, *service]
  environment:
    <<: *settings
    FANLINE_METRICS_HOST: 0.0.0.0
    FANLINE_METRICS_PORT: "9464"
  depends_on:
    declare: { condition: service_completed_successfully }
    postgres: { condition: service_healthy }
    rabbitmq: { condition: service_healthy }
    redis: { condition: service_healthy }
  # A worker finishes its batch, which may take a handler's limit of 60 s.
  stop_grace_period: 75s
  healthcheck:
    <<: *timing
    # The image has no curl. Only `serve` has no metrics port.
    test: >-
      python -I -S -c "import http.client as h;
      c = h.HTTPConnection('127.0.0.1', $${FANLINE_METRICS_PORT:-8000}, timeout=5);
      c.request('GET', '/readyz'); raise SystemExit(c.getresponse().status != 200)"

services:
  postgres:
    <<: *service
    image: ${FANLINE_POSTGRES_IMAGE:-postgres:18.1}
    command: postgres -c max_connections=200 -c shared_buffers=512MB -c max_wal_size=4GB -c random_page_cost=1.1 -c jit=off
    environment:
      POSTGRES_USER: fanline
      POSTGRES_DB: fanline
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?Set it in .env, as .env.example shows.}
    ports: ["127.0.0.1:${POSTGRES_PORT:-5432}:5432"]
    volumes: ["postgres:/var/lib/postgresql"]
    shm_size: 256m
    stop_grace_period: 60s
    healthcheck:
      <<: *timing
      # Over TCP: the server that sets up a new volume answers on its socket, and then stops.
      test: pg_isready --quiet --host 127.0.0.1 --username fanline

  rabbitmq:
    <<: *service
    image: ${FANLINE_RABBITMQ_IMAGE:-rabbitmq:4.3.5-management}
    # It keeps its data under its host's name, so a new name would find the queues gone.
    hostname: rabbitmq
    environment:
      RABBITMQ_DEFAULT_USER: fanline
      RABBITMQ_DEFAULT_PASS: ${RABBITMQ_PASSWORD:?Set it in .env, as .env.example shows.}
    configs: [{ source: rabbitmq, target: /etc/rabbitmq/conf.d/50-fanline.conf }]
    ports: ["127.0.0.1:${RABBITMQ_MANAGEMENT_PORT:-15672}:15672"]
    volumes: ["rabbitmq:/var/lib/rabbitmq"]
    stop_grace_period: 60s
    healthcheck:
      <<: *timing
      # This port opens last. rabbitmq-diagnostics would start an Erlang VM for each check.
      test: bash -c '< /dev/tcp/127.0.0.1/5672'

  # It holds only leases and a cache, so it needs no volume.
  redis:
    <<: *service
    image: ${FANLINE_REDIS_IMAGE:-redis:8.2}
    command: redis-server --requirepass ${REDIS_PASSWORD} --maxmemory 256mb --maxmemory-policy volatile-lru
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?Set it in .env, as .env.example shows.}
    healthcheck:
      <<: *timing
      test: redis-cli ping | grep -q PONG

  migrate:
    <<: *fanline
    build:
      context: .
      args: [PYTHON_IMAGE]
    command: migrate
    depends_on:
      postgres: { condition: service_healthy }

  declare:
    <<: *fanline
    command: topology declare
    depends_on:
      migrate: { condition: service_completed_successfully }
      rabbitmq: { condition: service_healthy }

  serve:
    <<: *process
    command: serve --host 0.0.0.0 --port 8000
    environment:
      <<: *settings
      FANLINE_API_TOKEN: ${FANLINE_API_TOKEN:?Set it in .env, as .env.example shows.}
    ports: ["127.0.0.1:${API_PORT:-8000}:8000"]

  relay: { <<: *process, command: relay }
  timeline: { <<: *process, command: consume timeline }
  push: { <<: *process, command: consume push }
  analytics: { <<: *process, command: consume analytics }
  archiver: { <<: *process, command: dlq archive }
  scheduler: { <<: *process, command: scheduler }

  prometheus:
    <<: *service
    profiles: [monitoring]
    image: ${FANLINE_PROMETHEUS_IMAGE:-prom/prometheus:v3.5.0}
    secrets: [admin_token]
    ports: ["127.0.0.1:${PROMETHEUS_PORT:-9090}:9090"]
    volumes: ["./deploy/prometheus:/etc/prometheus:ro", "prometheus:/prometheus"]
    healthcheck:
      <<: *timing
      test: wget -q -O /dev/null http://127.0.0.1:9090/-/ready

  grafana:
    <<: *service
    profiles: [monitoring]
    image: ${FANLINE_GRAFANA_IMAGE:-grafana/grafana:12.3.1}
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?Set it in .env, as .env.example shows.}
      GF_ANALYTICS_REPORTING_ENABLED: "false"
    ports: ["127.0.0.1:${GRAFANA_PORT:-3000}:3000"]
    volumes:
      - ./deploy/grafana/provisioning:/etc/grafana/provisioning:ro
      - ./deploy/grafana:/etc/fanline/dashboards:ro
      - grafana:/var/lib/grafana
    depends_on:
      prometheus: { condition: service_healthy }
    healthcheck:
      <<: *timing
      test: wget -q -O /dev/null http://127.0.0.1:3000/api/health

configs:
  rabbitmq:
    content: |
      # Halves the memory that a large backlog takes.
      raft.wal_max_size_bytes = 64000000
      log.connection.level = warning

secrets:
  admin_token: { environment: FANLINE_ADMIN_TOKEN }

volumes:
  postgres:
  rabbitmq:
  prometheus:
  grafana:
