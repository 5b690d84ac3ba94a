# GRADWIRE_API_KEY=... docker compose up --build --scale worker=2
# For a GPU: docker compose --profile gpu up --build --scale worker=0
name: gradwire

x-process: &process
  build: .
  init: true
  restart: unless-stopped
  stop_grace_period: 150s  # requests finish, then snapshots are written
  depends_on:
    redis:
      condition: service_healthy

x-health: &health
  interval: 20s
  timeout: 20s
  start_period: 60s

x-worker: &worker
  <<: *process
  command: [worker]
  environment: &environment
    GRADWIRE_REDIS_URL: redis://redis:6379
  networks: [back]
  healthcheck:
    <<: *health
    test: [CMD, gradwire, worker, --check]

services:
  redis:
    image: redis:8.8.0-alpine
    restart: unless-stopped
    command: >-
      redis-server --appendonly yes --appendfsync always --save ""
      --maxmemory ${REDIS_MAXMEMORY:-4gb} --maxmemory-policy noeviction --rdbcompression no
      --auto-aof-rewrite-min-size 512mb --auto-aof-rewrite-percentage 700
    volumes: [data:/data]
    networks: [back]
    healthcheck:
      <<: *health
      interval: 2s
      start_period: 10m  # a large append-only file takes a while to load
      test: [CMD, redis-cli, -e, dbsize]

  api:
    <<: *process
    command: [serve, --no-worker]
    environment:
      <<: *environment
      GRADWIRE_HOST: 0.0.0.0
      GRADWIRE_PORT: 8750
      GRADWIRE_API_KEY: ${GRADWIRE_API_KEY:?set it to a long random text, which clients then send}
    ports: ["127.0.0.1:8750:8750"]
    networks: [front, back]
    healthcheck:
      <<: *health
      test: [CMD, python, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:8750/readyz')"]

  worker: *worker

  gpu-worker:
    <<: *worker
    profiles: [gpu]
    build:
      context: .
      args:
        EXTRA: cuda12
    command: [worker, --device, cuda]
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              device_ids: ["${GPU:-0}"]
              capabilities: [gpu]

networks:
  front:
  back:
    internal: true  # Redis has no password, so nothing else may reach it

volumes:
  data:
