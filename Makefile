PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable
HAS_SOAPY := $(BIN)/python -c 'from radioscape.spectrum.radios.discovery import import_soapy; import_soapy()'

# Tools that pip cannot install are placed in .tools if they are not on PATH.
export PATH := $(PATH):$(CURDIR)/.tools/buf/bin:$(CURDIR)/.tools/helm/bin

.PHONY: docs gpu-test gpu-bench gpu browser-test chromium demo up test cluster-test helm lint bench features targets limits fuzz soak api redis mosquitto nginx java soapy prometheus buf
.NOTPARALLEL:

demo: .venv/plain.stamp redis
	@$(BIN)/radioscape demo

up: .venv/plain.stamp redis
	$(BIN)/radioscape up

test: .venv/dev.stamp redis mosquitto nginx java soapy prometheus helm
	$(BIN)/pytest -n 2 --ignore tests/integration/browser

browser-test: .venv/dev.stamp redis chromium
	$(BIN)/pytest tests/integration/browser

gpu-test: gpu redis
	RADIOSCAPE_TEST_DEVICE=cuda $(BIN)/pytest tests/unit/spectrum/cuda tests/integration/services/test_gpu_classifier.py

gpu-bench: gpu
	$(BIN)/pytest -s tools/benchmarks/gpu

gpu: .venv/dev.stamp
	@$(BIN)/python -c 'import sys; sys.tracebacklimit = 0; from radioscape.spectrum.backend import select_backend; print(select_backend("cuda").description)'

chromium:
	@command -v chromium >/dev/null || tools/install-package.sh Chromium chromium chromium chromium

# KUBECONFIG and ~/.kube are ignored. VALUES_FILE specifies the images, and ONLY is passed to pytest -k.
cluster-test: .venv/dev.stamp helm
	KUBECONFIG_FILE="$(KUBECONFIG_FILE)" VALUES_FILE="$(VALUES_FILE)" $(BIN)/pytest tests/cluster -vs -k "$(ONLY)"

lint: .venv/dev.stamp buf
	env buf lint protos
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# A full rebuild, since an incremental one does not repeat the warnings of unchanged pages.
docs: .venv/docs.stamp
	$(BIN)/sphinx-build --quiet --fresh-env --fail-on-warning docs build/docs

# ONLY is passed to pytest -k. BENCH_OPTIONS=--benchmark-disable runs each benchmark once, on its smallest input.
BENCHMARKS = $(BIN)/pytest tools/benchmarks --ignore tools/benchmarks/gpu -k "$(ONLY)" \
	--benchmark-columns min,median,rounds --benchmark-sort name $(BENCH_OPTIONS)

bench: .venv/dev.stamp redis
	$(BENCHMARKS)

features targets: .venv/dev.stamp redis
	$(BENCHMARKS) -m $(@:s=)

limits: .venv/dev.stamp redis
	$(BIN)/pytest tests/limits -m "" -k "$(ONLY)"
	$(BENCHMARKS) -m limit

fuzz: .venv/fuzz.stamp redis
	$(BIN)/python -m tools.fuzz

soak: .venv/dev.stamp redis
	$(BIN)/python -m tools.soak

api: .venv/dev.stamp
	$(BIN)/python -m tools.api

include docker/images.mk

redis:
	@command -v redis-server >/dev/null || command -v valkey-server >/dev/null || \
		tools/install-package.sh Redis redis-server valkey redis

# The tests start a private broker. Debian and Homebrew install it in an sbin directory, which may not be on PATH.
mosquitto:
	@PATH="$$PATH:/usr/sbin:/usr/local/sbin:/opt/homebrew/sbin" command -v mosquitto >/dev/null || \
		tools/install-package.sh Mosquitto mosquitto mosquitto mosquitto

# The tests start a private reverse proxy.
nginx:
	@PATH="$$PATH:/usr/sbin" command -v nginx >/dev/null || tools/install-package.sh nginx nginx nginx nginx

# The tests start a private Prometheus, and check the alerts with promtool, which conda-forge's package omits.
prometheus:
	@command -v prometheus >/dev/null && command -v promtool >/dev/null || \
		tools/install-package.sh Prometheus prometheus golang-github-prometheus prometheus

# The tests start a real TorchServe.
java:
	@java -version 2>/dev/null || tools/install-package.sh Java default-jre-headless java-latest-openjdk-headless openjdk

# The tests compile a mock SoapySDR driver. The system's binding works in a .venv of the same Python version.
soapy: .venv/plain.stamp
	@command -v g++ >/dev/null || tools/install-package.sh "A C++ compiler" g++ gcc-c++ gcc
	@echo '#include <SoapySDR/Config.h>' | g++ -E -x c++ - >/dev/null 2>&1 || \
		tools/install-package.sh SoapySDR libsoapysdr-dev SoapySDR-devel soapysdr
	@$(HAS_SOAPY) 2>/dev/null || { \
		tools/install-package.sh "SoapySDR's binding" python3-soapysdr python3-SoapySDR soapysdr && $(HAS_SOAPY); }

buf:
	@command -v buf >/dev/null || { command -v micromamba >/dev/null && \
		micromamba create -qy -p ./.tools/buf -c conda-forge buf; } || \
		{ echo "make lint needs buf (https://buf.build) or micromamba on PATH" >&2; exit 1; }

helm:
	@command -v helm >/dev/null || { command -v micromamba >/dev/null && \
		micromamba create -qy -p ./.tools/helm -c conda-forge kubernetes-helm; } || \
		{ echo "the chart's tests need helm (https://helm.sh) or micromamba on PATH" >&2; exit 1; }

# venv installs pip last, so an interrupted creation is repeated.
$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/plain.stamp: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) .
	touch $@

.venv/dev.stamp: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) '.[dev,gpu,learn,torchserve]'
	touch $@ .venv/plain.stamp

.venv/docs.stamp: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) '.[docs]'
	touch $@ .venv/plain.stamp

.venv/fuzz.stamp: .venv/dev.stamp
	$(INSTALL) '.[fuzz]'
	touch $@
