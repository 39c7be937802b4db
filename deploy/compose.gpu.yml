# NVIDIA's image, the GPUs and your own models:
#   MODEL_REPOSITORY=/srv/models docker compose -f docker-compose.yml -f deploy/compose.gpu.yml up
services:
  triton:
    build: !reset null
    image: nvcr.io/nvidia/tritonserver:${TRITON_VERSION:-25.08}-py3
    # From release 26.04 on, shared memory needs TRITON_ARGS=--allow-client-shm=true.
    command: >-
      python3 /opt/watchdog.py --leftovers /dev/shm/triton-models_*
      http://gateway:8080/health/triton
      tritonserver --model-repository=/models
      --backend-config=python,shm-region-prefix-name=triton-models_ ${TRITON_ARGS:-}
    environment:
      HOME: /tmp
      USER: triton # the image has no name for this user id, and PyTorch asks for one
    read_only: false
    ulimits: {memlock: -1, stack: 67108864}
    volumes: !override
      - shm:/dev/shm:nocopy
      - ./deploy/watchdog.py:/opt/watchdog.py:ro
      - type: bind
        source: ${MODEL_REPOSITORY:?set it to the folder of your models}
        target: /models
        read_only: true
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]
