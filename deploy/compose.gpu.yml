# NVIDIA's image, the GPUs and your own models:
#   MODEL_REPOSITORY=/srv/models docker compose -f docker-compose.yml -f deploy/compose.gpu.yml up
services:
  triton:
    build: !reset null
    # vLLM and TensorRT-LLM have images of their own, whose tags end in -vllm-python-py3 and
    # -trtllm-python-py3.
    image: ${TRITON_IMAGE:-nvcr.io/nvidia/tritonserver:${TRITON_VERSION:-25.08}-py3}
    # From release 26.04 on, shared memory needs a flag that older releases reject.
    # The prefix begins with Triton's default one, under which no client may register a region.
    command: >-
      python3 /opt/watchdog.py --if-known=--allow-client-shm=true
      --leftovers /dev/shm/triton_python_backend_shm_region_triton-models_*
      http://gateway:8080/health/triton
      tritonserver --model-repository=/models
      --backend-config=python,shm-region-prefix-name=triton_python_backend_shm_region_triton-models_
      ${TRITON_ARGS:-}
    environment:
      HOME: /tmp
      HF_HOME: /var/cache/huggingface # the `weights` volume
      XDG_CACHE_HOME: /var/cache/huggingface/other # for PyTorch's and vLLM's downloads
      USER: triton # the image has no name for this user id, and PyTorch asks for one
    read_only: false
    ulimits: {memlock: -1, stack: 67108864}
    volumes: # in addition to those in docker-compose.yml
      # A new volume takes its permissions from the image's folder. This image has no folder for
      # downloads, so without this second mount only root could write to the volume.
      - weights:/var/tmp
      - type: bind
        source: ${MODEL_REPOSITORY:?set it to the folder of your models}
        target: /models
        read_only: true
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]
