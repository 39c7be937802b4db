# numpy 1.26, which the embedded Triton needs, has wheels for 3.11 and 3.12 only.
PYTHON ?= $(firstword $(foreach p,python3.12 python3.11,$(shell $(p) -V >/dev/null 2>&1 && echo $(p))) python3)
VENV ?= .venv
CLIENTS ?= .tools/clients
GENERATOR ?= .tools/generator
BIN := $(VENV)/bin
PIP := $(BIN)/pip install --quiet --constraint constraints.txt
APT = $(if $(filter 0,$(shell id -u)),,sudo) env DEBIAN_FRONTEND=noninteractive apt-get --quiet

# The tests' packages are not compiled at their install, but once they are first imported.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: $(shell sed -n "s/^\([a-z][a-z-]*\):.*/\1/p" Makefile)

run: $(VENV)/.run
	@exec $(BIN)/triton-gateway demo $(ARGS)

run-examples: $(VENV)/.examples
	@exec $(BIN)/triton-gateway serve --model-repository examples/models --config examples/gateway.yaml $(ARGS)

test: $(VENV)/.test
	$(BIN)/pytest --numprocesses 3 --dist loadfile -m 'not slow' $(ARGS)

test-slow: $(VENV)/.dev
	$(BIN)/pytest --numprocesses 3 --dist loadfile -m slow $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/mypy
	for model in gateway/demo/models/*/1/model.py examples/models/*/1/model.py; do $(BIN)/mypy $$model || exit; done
	MYPYPATH=gateway/supervisor/onnxruntime $(BIN)/mypy -m model

check-package: $(VENV)/.dev
	$(BIN)/pytest tests/package/check_documented_installs.py tests/package/check_installs.py

check-typed-client: $(VENV)/.dev $(GENERATOR)/.installed
	GENERATOR=$(GENERATOR) $(BIN)/pytest tests/frontends/infer/check_typed_client.py $(ARGS)

check-page: $(VENV)/.dev
	command -v chromium || command -v chromium-browser || command -v google-chrome || \
		{ $(APT) update && $(APT) install --yes --no-install-recommends chromium fonts-dejavu-core; }
	command -v nginx || { $(APT) update && $(APT) install --yes --no-install-recommends nginx-light; }
	command -v firefox-esr || command -v firefox || \
		{ $(APT) update && $(APT) install --yes --no-install-recommends firefox-esr; }
	command -v geckodriver || test -x .tools/geckodriver/bin/geckodriver || \
		micromamba create --yes --quiet --prefix .tools/geckodriver --override-channels --channel conda-forge geckodriver
	PATH="$$PATH:$(CURDIR)/.tools/geckodriver/bin" $(BIN)/pytest tests/frontends/status/check_*.py $(ARGS)

check-redis: $(VENV)/.dev
	command -v redis-server || command -v valkey-server || test -x .tools/valkey/bin/valkey-server || \
		micromamba create --yes --quiet --prefix .tools/valkey --override-channels --channel conda-forge valkey-server
	PATH="$$PATH:$(CURDIR)/.tools/valkey/bin" STORE=redis $(BIN)/pytest --numprocesses 2 --dist loadfile \
		tests/store/*.py tests/tenants/check_rate_store.py $(ARGS)

check-newer-triton: $(VENV)/.dev
	VENV=$(VENV) tests/newer_triton/check $(ARGS)

check-images: $(VENV)/.dev
	$(BIN)/pytest tests/images/check_images.py $(ARGS)

check-examples: $(VENV)/.examples $(CLIENTS)/.installed
	VENV=$(VENV) $(CLIENTS)/bin/pytest --config-file tests/examples/pytest.ini tests/examples $(ARGS)

check-deploy: $(VENV)/.dev
	VENV=$(VENV) deploy/check $(ARGS)

check-compose: $(VENV)/.dev
	VENV=$(VENV) tests/images/check-compose $(ARGS)

render-deploy: $(VENV)/.dev
	set -e; . deploy/tools.sh; once helm from_conda_forge kubernetes-helm
	PATH="$(CURDIR)/.tools/helm/bin:$$PATH" $(BIN)/python -m deploy.render

fuzz: $(VENV)/.dev
	$(PIP) --editable '.[fuzz]'
	FUZZ_ROUNDS=100000 $(BIN)/pytest -s --timeout 1800 tests/frontends/test_fuzz.py tests/frontends/*/test_fuzz.py \
		tests/tensors/test_values.py tests/tensors/test_array_text.py tests/text/test_generated.py \
		tests/capture/test_fuzz.py tests/fuzz/*.py \
		tests/frontends/openai/test_document.py tests/frontends/openai/check_openapi.py $(ARGS)

bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks.throughput $(ARGS)

bench-autoscale: $(VENV)/.dev
	command -v prometheus || test -x .tools/prometheus/bin/prometheus || \
		micromamba create --yes --quiet --prefix .tools/prometheus --override-channels --channel conda-forge prometheus
	PATH="$$PATH:$(CURDIR)/.tools/prometheus/bin" $(BIN)/python -m benchmarks.autoscale $(ARGS)

bench-batch: $(VENV)/.dev
	$(BIN)/python -m benchmarks.batch $(ARGS)

bench-capture: $(VENV)/.dev
	$(BIN)/python -m benchmarks.capture $(ARGS)

bench-grpc: $(VENV)/.dev
	$(BIN)/python -m benchmarks.grpc_port $(ARGS)

bench-overload: $(VENV)/.dev
	$(BIN)/python -m benchmarks.overload $(ARGS)

bench-faults: $(VENV)/.dev
	$(BIN)/python -m benchmarks.faults $(ARGS)

bench-fleet: $(VENV)/.dev
	$(BIN)/python -m benchmarks.fleet $(ARGS)

bench-loading: $(VENV)/.dev
	$(BIN)/python -m benchmarks.loading $(ARGS)

bench-login: $(VENV)/.dev
	$(BIN)/python -m benchmarks.login $(ARGS)

bench-onnx: $(VENV)/.dev
	$(BIN)/python -m benchmarks.onnx_backend $(ARGS)

bench-openai: $(VENV)/.dev
	$(BIN)/python -m benchmarks.openai_api $(ARGS)

bench-rollouts: $(VENV)/.dev
	$(BIN)/python -m benchmarks.rollouts $(ARGS)

bench-status: $(VENV)/.dev
	$(BIN)/python -m benchmarks.status $(ARGS)

soak: $(VENV)/.dev
	$(BIN)/python -m benchmarks.soak $(ARGS)

clean:
	rm -rf $(VENV) .tools dist

$(VENV)/.created: pyproject.toml constraints.txt
	@$(PYTHON) -I gateway/supervisor/host.py
	@echo "Installing into $(VENV); this takes a minute or two, once."
	@$(PYTHON) -m venv $(VENV)
	@touch $@

$(VENV)/.run: $(VENV)/.created
	@$(PIP) --editable '.[local]'
	@touch $@

$(VENV)/.examples: $(VENV)/.run
	@$(PIP) --editable '.[text]'
	@touch $@

# transformers and cohere need an older `tokenizers` than the gateway, so they are kept apart.
$(CLIENTS)/.installed: tests/examples/requirements.txt
	$(PYTHON) -m venv $(CLIENTS)
	$(CLIENTS)/bin/pip install --quiet --requirement $<
	@touch $@

$(GENERATOR)/.installed: tests/frontends/infer/generator.txt
	$(PYTHON) -m venv $(GENERATOR)
	$(GENERATOR)/bin/pip install --quiet --requirement $<
	@touch $@

$(VENV)/.test: $(VENV)/.created
	$(PIP) --no-compile --editable '.[local,oidc,otel,redis,text,test]'
	@touch $(VENV)/.run $@

$(VENV)/.dev: $(VENV)/.test
	$(PIP) --no-compile --editable '.[local,oidc,otel,redis,text,test,dev]'
	@touch $@
