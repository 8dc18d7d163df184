# deploy/generate-secrets
# docker compose -f deploy/compose.yaml up --build --wait --scale worker=2
#
# Settings go in deploy/.env. docs/reference/deployment.md lists them.
name: offramp

x-offramp: &offramp
  image: ${COMPOSE_PROJECT_NAME}-service
  # Never a stranger's image of that name: `worker` builds it for both services.
  pull_policy: never
  restart: unless-stopped
  init: true
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  tmpfs: [/tmp]
  volumes: ["scratch:/var/lib/offramp"]
  depends_on:
    postgres: {condition: service_healthy}
    s3: {condition: service_healthy}

x-settings: &settings
  OFFRAMP_DATABASE_URL: postgresql://offramp:${OFFRAMP_POSTGRES_PASSWORD:?run deploy/generate-secrets}@postgres/offramp
  OFFRAMP_STORAGE_URL: s3://offramp
  OFFRAMP_S3_ENDPOINT: http://s3:9000
  AWS_ACCESS_KEY_ID: offramp
  AWS_SECRET_ACCESS_KEY: ${OFFRAMP_S3_PASSWORD:?run deploy/generate-secrets}
  # These are passed on where they are set.
  OFFRAMP_ALLOWED_FACTORIES:
  OFFRAMP_JOB_MEMORY_BYTES:
  OFFRAMP_JOB_OUTPUT_BYTES:
  OFFRAMP_JOB_PROCESSES:
  OFFRAMP_JOB_SECONDS:
  OFFRAMP_JOB_THREADS:
  OFFRAMP_LOG_LEVEL:
  OFFRAMP_WORKER_TIMEOUT_SECONDS:

services:
  api:
    <<: *offramp
    command: [serve, --workers, "0", --listen, "0.0.0.0:50051", --web-listen, "0.0.0.0:8051"]
    environment:
      <<: *settings
      OFFRAMP_TOKEN: ${OFFRAMP_TOKEN:?run deploy/generate-secrets}
      # The ports are published on the host's loopback. To go beyond it, add compose.tls.yaml.
      OFFRAMP_ALLOW_PLAINTEXT: "true"
      OFFRAMP_PUBLIC_ADDRESS:
      OFFRAMP_WEBHOOK:
      OFFRAMP_WEBHOOK_SECRET:
    ports:
      - ${OFFRAMP_PUBLISH:-127.0.0.1:50051}:50051
      - ${OFFRAMP_WEB_PUBLISH:-127.0.0.1:8051}:8051
    networks: [outside, inside]

  worker: &worker
    <<: *offramp
    build: &build
      context: ..
      dockerfile: deploy/Dockerfile
      args: &arguments
        PYTHON_IMAGE: ${PYTHON_IMAGE:-python:3.12.12-slim-bookworm}
        TORCH_INDEX_URL:
    command: [worker]
    environment:
      <<: *settings
      OFFRAMP_ALLOWED_PACKAGES:
      OFFRAMP_ENVIRONMENTS_BYTES:
      OFFRAMP_PACKAGE_INDEX:
    volumes: ["scratch:/var/lib/offramp", "./packages:/packages:ro"]
    # A worker gets a route out only if it may install packages. A job's process never has one.
    networks: [inside, "packages${OFFRAMP_ALLOWED_PACKAGES:+-outside}"]
    # Longer than a worker drains.
    stop_grace_period: 75s

  gguf-worker:
    <<: *worker
    profiles: [gguf]
    image: ${COMPOSE_PROJECT_NAME}-gguf
    build:
      <<: *build
      args: {<<: *arguments, GGUF: "yes"}

  postgres:
    image: ${POSTGRES_IMAGE:-postgres:18.1-bookworm}
    restart: unless-stopped
    environment:
      POSTGRES_USER: offramp
      POSTGRES_DB: offramp
      POSTGRES_PASSWORD: ${OFFRAMP_POSTGRES_PASSWORD:?run deploy/generate-secrets}
    # Right from version 18 on. Older images keep their data in a volume of their own below this.
    volumes: ["postgres:/var/lib/postgresql"]
    networks: [inside]
    healthcheck:
      # Over TCP, since the server that makes the database on first start answers on the socket.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, offramp]
      interval: 3s
      start_period: 60s

  s3:
    image: ${S3_IMAGE:-pgsty/silo:RELEASE.2026-11-12T00-00-00Z}
    restart: unless-stopped
    command: [server, /data]
    environment:
      MINIO_ROOT_USER: offramp
      MINIO_ROOT_PASSWORD: ${OFFRAMP_S3_PASSWORD:?run deploy/generate-secrets}
      MINIO_BROWSER: "off"
      MINIO_UPDATE: "off"
    volumes: ["s3:/data"]
    networks: [inside]
    healthcheck:
      test: [CMD, mc, ready, local]
      interval: 3s
      start_period: 60s

networks:
  outside:
  inside:
    internal: true
  packages:
    internal: true
  packages-outside:

volumes:
  postgres:
  s3:
  scratch:
