# GRADWIRE_API_KEY=... docker compose up --build --scale worker=2
# For a GPU: docker compose --profile gpu up --build --scale worker=0
# With the blobs in S3: GRADWIRE_BLOBS=s3://blobs/gradwire docker compose --profile s3 up --build
name: gradwire

x-process: &process
  build: .
  init: true
  restart: unless-stopped
  stop_grace_period: 150s  # requests finish, then snapshots are written
  depends_on:
    redis:
      condition: service_healthy
    s3:
      condition: service_healthy
      required: false

x-health: &health
  interval: 20s
  timeout: 20s
  start_period: 60s

x-worker: &worker
  <<: *process
  command: [worker]
  environment: &environment
    GRADWIRE_REDIS_URL: redis://redis:6379
    GRADWIRE_BLOBS: ${GRADWIRE_BLOBS:-redis}
    AWS_ENDPOINT: http://s3:8333
    AWS_ACCESS_KEY_ID: gradwire
    AWS_SECRET_ACCESS_KEY: gradwire  # Only the internal network reaches that server.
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

  s3:
    profiles: [s3]
    image: chrislusf/seaweedfs:4.18
    restart: unless-stopped
    command: [server, -s3, -s3.port=8333, -master.telemetry=false, -master.peers=none, -volume.max=0]
    environment:
      AWS_ACCESS_KEY_ID: gradwire
      AWS_SECRET_ACCESS_KEY: gradwire
    volumes: [blobs:/data]
    networks: [back]
    healthcheck:
      <<: *health
      interval: 2s
      test: [CMD, wget, -q, --spider, "http://s3:8333/status"]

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
  blobs:
