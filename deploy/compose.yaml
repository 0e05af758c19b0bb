# Batchmill on one GPU machine, with its private Redis. From the repository's root:
#   export BATCHMILL_API_KEYS=me:$(openssl rand -hex 24)
#   docker compose -f deploy/compose.yaml up --build --detach
name: batchmill

services:
  batchmill:
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    command: [serve, --config, /etc/batchmill.yaml, --host, 0.0.0.0, --port, "8000"]
    environment:
      BATCHMILL_API_KEYS: ${BATCHMILL_API_KEYS:?set it to NAME:SECRET}
      HF_TOKEN:
    ports:
      - ${BATCHMILL_LISTEN:-127.0.0.1:8000}:8000
    configs:
      - {source: batchmill, target: /etc/batchmill.yaml}
    volumes:
      - state:/state
      - models:/cache
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}
    shm_size: 8gb  # for Ray's object store, and for GPUs that share a model
    init: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    restart: unless-stopped
    stop_grace_period: 45s  # the service takes up to 30 s to hand back its rows
    healthcheck:
      test: [CMD, curl, --fail, --silent, "http://127.0.0.1:8000/ready"]
      start_period: 10m

configs:
  batchmill:
    file: ${BATCHMILL_CONFIG:-../config/one-gpu.yaml}

volumes:
  state:
  models:
