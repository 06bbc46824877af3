# Two services with a PostgreSQL each, and one RabbitMQ. The README says how to start it.
name: shop-and-billing

x-service: &service
  build: ../..
  image: fanline:local
  command: up --host 0.0.0.0
  init: true
  restart: unless-stopped
  stop_grace_period: 75s
  volumes: [".:/app:ro"]

x-settings: &settings
  FANLINE_AMQP_URL: amqp://fanline:${PASSWORD:?Set it in .env, as the README shows.}@rabbitmq/%2F
  FANLINE_REDIS_URL: none
  FANLINE_ADMIN_TOKEN: ${PASSWORD}
  FANLINE_API_TOKEN: ${PASSWORD}

x-database: &database
  image: postgres:18.1
  environment:
    POSTGRES_PASSWORD: ${PASSWORD}
  healthcheck: { test: pg_isready --quiet --host 127.0.0.1, interval: 2s, start_period: 60s }

services:
  shop:
    <<: *service
    environment:
      <<: *settings
      FANLINE_NAMESPACE: shop
      FANLINE_APP: shop.py
      FANLINE_DATABASE_URL: postgresql://postgres:${PASSWORD}@shop-db/postgres
    ports: ["127.0.0.1:8000:8000"]
    depends_on:
      shop-db: { condition: service_healthy }
      rabbitmq: { condition: service_healthy }

  billing:
    <<: *service
    environment:
      <<: *settings
      FANLINE_NAMESPACE: billing
      FANLINE_APP: billing.py
      FANLINE_DATABASE_URL: postgresql://postgres:${PASSWORD}@billing-db/postgres
    ports: ["127.0.0.1:8001:8000"]
    depends_on:
      billing-db: { condition: service_healthy }
      rabbitmq: { condition: service_healthy }

  shop-db: *database
  billing-db: *database

  rabbitmq:
    image: rabbitmq:4.3.5
    hostname: rabbitmq
    environment:
      RABBITMQ_DEFAULT_USER: fanline
      RABBITMQ_DEFAULT_PASS: ${PASSWORD}
    healthcheck: { test: "bash -c '< /dev/tcp/127.0.0.1/5672'", interval: 2s, start_period: 120s }
