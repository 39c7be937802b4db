# Two images, built from the repository's root:
#   docker build -f deploy/Dockerfile --target gateway -t triton-gateway .
#   docker build -f deploy/Dockerfile --target triton -t triton-gateway-triton .

# The embedded Triton needs glibc 2.35, a shared libpython, and a Python with numpy 1.26 wheels.
FROM python:3.12-slim-bookworm AS base
ENV PATH=/opt/venv/bin:$PATH

FROM base AS source
WORKDIR /src
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY gateway gateway

FROM source AS gateway-build
RUN python -m venv /opt/venv && pip install --constraint constraints.txt '.[oidc,otel,redis,text]'

FROM source AS triton-build
RUN python -m venv /opt/venv && pip install --constraint constraints.txt '.[local]'

# One user in both images, since the files in shared memory are private to their owner.
FROM base AS runtime
RUN useradd --uid 10001 --user-group --no-create-home --home-dir /tmp gateway \
    && install --directory --owner gateway --group gateway /var/cache/huggingface
USER 10001:10001

FROM runtime AS triton
COPY --from=triton-build /opt/venv /opt/venv
ENV HF_HOME=/var/cache/huggingface
EXPOSE 8000 8001 8002
CMD ["triton-gateway", "triton", "--host", "0.0.0.0"]

FROM runtime AS gateway
COPY --from=gateway-build /opt/venv /opt/venv
EXPOSE 8080 8081
CMD ["triton-gateway", "serve", "--host", "0.0.0.0"]
