# Triton on the example models, the gateway and Prometheus, for Docker or Podman. See
# docs/deployment.md. No service waits for another's health: Podman without systemd never checks it.
name: triton-gateway

x-confined: &confined
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging:
    driver: json-file
    options: {max-size: 100m}

x-ours: &ours
  <<: *confined
  user: "10001:10001" # one user for Triton and the gateway: shared-memory files are private
  init: true
  read_only: true
  stop_grace_period: 35s

services:
  triton:
    <<: *ours
    build: {context: ., dockerfile: deploy/Dockerfile, target: triton}
    command: >-
      python3 /opt/watchdog.py http://gateway:8080/health/triton
      triton-gateway triton --host 0.0.0.0
    networks: [triton] # it checks no keys, so it publishes no port
    tmpfs: ["/tmp:exec,mode=1777"] # the Python backend runs from there
    volumes:
      - shm:/dev/shm:nocopy
      - weights:/var/cache/huggingface
      - ./deploy/watchdog.py:/opt/watchdog.py:ro,z # `z` lets it be read under SELinux
    healthcheck:
      test: python3 -c 'import urllib.request as r; r.urlopen("http://127.0.0.1:8000/v2/health/ready")'
      interval: 5s
      timeout: 5s
      start_period: 1h # time to download or load large models

  gateway:
    <<: *ours
    build: {context: ., dockerfile: deploy/Dockerfile, target: gateway}
    command: triton-gateway serve --host 0.0.0.0
    environment:
      GATEWAY_TRITON: triton:8001
      GATEWAY_GRPC_PORT: "8081"
      GATEWAY_METRICS__PORT: "8082" # it checks no keys, so it is not published
      GATEWAY_STORE: ${GATEWAY_STORE:-} # see the `valkey` service
      GATEWAY_RATE_LIMIT_STORE: ${GATEWAY_RATE_LIMIT_STORE:-}
      GATEWAY_WORKERS: ${GATEWAY_WORKERS:-2}
    ports: ["127.0.0.1:8080:8080", "127.0.0.1:8081:8081"]
    networks: [default, triton]
    tmpfs: ["/tmp:mode=1777"]
    volumes: ["shm:/dev/shm:nocopy"]
    depends_on: [triton]
    healthcheck:
      test: python3 -c 'import urllib.request as r; r.urlopen("http://127.0.0.1:8080/health/ready")'
      interval: 5s
      timeout: 5s
      start_period: 1h # it is not ready before Triton is

  prometheus:
    <<: *confined
    image: docker.io/prom/prometheus:v3.5.0
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --web.listen-address=0.0.0.0:9090
    ports: ["127.0.0.1:9090:9090"]
    networks: [default, triton]
    volumes:
      - ./deploy/prometheus:/etc/prometheus:ro,z
      - metrics:/prometheus
    depends_on: [gateway]
    healthcheck:
      test: [CMD, promtool, query, instant, "http://127.0.0.1:9090", up]
      interval: 5s
      timeout: 5s
      start_period: 1m

  grafana:
    <<: *confined
    profiles: [grafana]
    image: docker.io/grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/dashboards/gateway.json
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./deploy/grafana/datasource.yml:/etc/grafana/provisioning/datasources/prometheus.yml:ro,z
      - ./deploy/grafana/provider.yml:/etc/grafana/provisioning/dashboards/gateway.yml:ro,z
      - ./deploy/grafana/dashboard.json:/etc/dashboards/gateway.json:ro,z
    depends_on: [prometheus]

  # Keeps what must outlive a restart, or hold over several gateways:
  #   GATEWAY_STORE=redis://valkey:6379 docker compose --profile valkey up
  valkey:
    <<: *confined
    profiles: [valkey]
    image: docker.io/valkey/valkey:8.1-alpine
    user: valkey
    read_only: true
    command: [valkey-server, --appendonly, "yes", --maxmemory, 64mb]
    volumes: ["store:/data"]
    healthcheck:
      test: [CMD, valkey-cli, ping]
      interval: 5s
      timeout: 5s

networks:
  triton: # only the gateway and Prometheus share it with Triton

volumes:
  # A volume, because `ipc: service:triton` would stop sharing when Triton's container restarts.
  shm:
    # Without `uid`, Podman would give it the owner and mode of the image's folder.
    driver_opts: {type: tmpfs, device: tmpfs, o: "size=${SHM_SIZE:-2g},mode=1777,uid=10001"}
  weights:
  metrics:
  store:
