name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_call: # before publishing

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
          cache: pip
          cache-dependency-path: constraints.txt
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
          micromamba-binary-path: ${{ runner.temp }}/micromamba/micromamba
      - run: echo "$RUNNER_TEMP/micromamba" >> "$GITHUB_PATH"
      - run: bash .ci/run

  compose:
    runs-on: ubuntu-24.04
    timeout-minutes: 25
    defaults:
      run:
        shell: bash # with pipefail
    env:
      COMPOSE_PROFILES: grafana
    steps:
      - uses: actions/checkout@v4
      - run: docker compose up --build --wait --wait-timeout 600
      - name: Send a request through the gateway
        run: |
          curl --fail-with-body localhost:8080/infer \
            -d '{"model": "embed", "inputs": {"TEXT": ["a cat", "a kitten"]}}' |
            jq --exit-status '.outputs.EMBEDDING | map(length) == [384, 384]'
      - name: Use shared memory, before and after a restart of each container
        run: |
          jq -nc '{model: "audio_segments", inputs: {AUDIO: [range(100000) | 0.5], SAMPLE_RATE: 16000}}' > large.json
          for service in "" triton gateway; do
            [ -z "$service" ] || docker compose restart "$service"
            curl --fail --retry 60 --retry-delay 2 --retry-all-errors -o /dev/null \
              localhost:8080/infer -d @large.json
            docker compose exec -T prometheus wget -qO- http://gateway:8082/metrics > metrics.txt
            grep '^gateway_shm_requests_total' metrics.txt
            if grep -E '^gateway_shm_fallbacks_total.* [1-9]' metrics.txt; then exit 1; fi
          done
      - name: Prometheus scrapes both, and Grafana has the dashboard
        timeout-minutes: 3
        run: |
          until curl --silent localhost:9090/api/v1/query -d 'query=sum(up)' |
            jq --exit-status '.data.result[0].value[1] == "2"'; do sleep 2; done
          curl --fail --retry 30 --retry-delay 2 --retry-all-errors -o /dev/null \
            localhost:3000/api/dashboards/uid/triton-gateway
      - if: failure()
        run: docker compose logs
      - if: always()
        run: docker compose down --volumes
