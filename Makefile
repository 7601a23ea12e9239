PYTHON ?= python3
BIN := .venv/bin
LATEST := .venv-latest/bin
OLDEST := .venv-oldest/bin
# Each file stays in one process, so that its servers and workers start once.
# The third process uses the cores while another waits for a timeout or a server.
PYTEST := -m pytest --numprocesses 3 --dist loadfile

# The tests start many processes, which would each compile the packages anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint format test-avx2 test-kubernetes test-latest test-oldest

demo: .venv/.installed
	$(BIN)/python examples/demo.py

test: .venv/.installed
	$(BIN)/python $(PYTEST)

lint: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/.installed
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

# On a CPU with AVX-512, FBGEMM, torch and Numba have other kernels than on one with only AVX2.
# Inductor's cache does not tell vector widths apart, and its AVX-512 kernels would give NaN here.
test-avx2: .venv/.installed
	TORCHINDUCTOR_CACHE_DIR=$(CURDIR)/.venv/inductor-avx2 \
	  FBGEMM_ENABLE_INSTRUCTIONS=AVX2 ATEN_CPU_CAPABILITY=avx2 \
	  NUMBA_CPU_NAME=haswell NUMBA_CPU_FEATURES=+avx2,+fma,+f16c $(BIN)/python $(PYTEST) tests/torch

# The manifests on a real control plane, and the Dockerfile's images. See docs/kubernetes.md.
test-kubernetes: .venv/.installed
	bash .ci/kubernetes

test-latest: .venv-latest/.installed
	$(LATEST)/python $(PYTEST) tests/torch

test-oldest: .venv-oldest/.installed
	$(OLDEST)/python $(PYTEST) tests/planner tests/api

# TorchRec requires FBGEMM's CUDA build, so it goes in last and without its requirements.
.venv/.installed: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[cpu,bucket,postgres,dev]"
	$(BIN)/pip install --quiet --no-deps torchrec==1.8.0
	touch $@

# About 6 GB. With an NVIDIA driver it takes the `cuda` extra, and the tests marked `gpu` run.
.venv-latest/.installed: pyproject.toml
	test -x $(LATEST)/pip || $(PYTHON) -m venv .venv-latest
	if command -v nvidia-smi >/dev/null; then \
	  $(LATEST)/pip install --quiet --editable ".[cuda,dev]"; \
	else \
	  $(LATEST)/pip install --quiet --editable ".[dev]" torch==2.14.1 "fbgemm-gpu-cpu==1.9.*" \
	    numba grpcio grpcio-health-checking cryptography \
	    pyre-extensions tensordict torchmetrics==1.0.3 tqdm && \
	  $(LATEST)/pip install --quiet --no-deps "torchrec==1.9.*"; \
	fi
	touch $@

# The planner and the service, with each requirement at the lowest version that it allows.
.venv-oldest/.installed: pyproject.toml
	test -x $(OLDEST)/pip || $(PYTHON) -m venv .venv-oldest
	$(OLDEST)/python -c "import tomllib; p = tomllib.load(open('pyproject.toml', 'rb'))['project']; \
	  print(*p['dependencies'], *p['optional-dependencies']['postgres'], sep='\n')" \
	  | sed 's/>=/==/' >.venv-oldest/lowest.txt
	$(OLDEST)/pip install --quiet --editable . --requirement .venv-oldest/lowest.txt \
	  jsonschema-rs playwright psutil pytest pytest-timeout pytest-xdist "schemathesis>=4"
	touch $@
