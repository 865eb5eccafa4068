BIN := .venv/bin
PYTHON := $(BIN)/python$(shell cat .python-version)
# Without uv on PATH, pip installs it into .uv.
UV ?= $(or $(shell command -v uv),.uv/bin/uv)
UV_BOOTSTRAP := $(filter .uv/bin/uv,$(UV))
INSTALL := $(UV) pip install --quiet --upgrade --python .venv --requirements pyproject.toml --editable .
# Idle OpenMP threads must not spin while the other pytest worker needs their core.
PYTEST := OMP_WAIT_POLICY=passive $(PYTHON) -m pytest -q -n 2
GPU_EMULATOR_DIRECTORY ?= ../shared/gpu_emulator

.PHONY: setup demo test test-gpu-emulator lint bench

setup: .venv/dev-installed

demo: .venv/core-installed
	$(BIN)/lvdask demo

# In collection order the short doctests come last, so both workers finish together.
test: setup
	$(PYTEST) --cache-clear --dist loadfile --no-loadscope-reorder --ignore tests/test_gpu_build.py
	LVDASK_ALL_TESTS=1 $(PYTEST) tests/test_gpu_build.py

test-gpu-emulator: setup
	PYTHONPATH=$(GPU_EMULATOR_DIRECTORY) $(PYTEST) -p gpu_emulator -m gpu -W default tests

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: setup
	$(PYTHON) -m benchmarks $(ONLY)

.uv/bin/uv:
	python3 -m venv .uv
	.uv/bin/python -m pip install --quiet uv

# This also replaces a .venv of another Python version.
$(PYTHON): | $(UV_BOOTSTRAP)
	$(UV) venv --quiet --clear .venv

.venv/core-installed: pyproject.toml | $(PYTHON) $(UV_BOOTSTRAP)
	$(INSTALL)
	touch $@

.venv/dev-installed: pyproject.toml | $(PYTHON) $(UV_BOOTSTRAP)
	$(INSTALL) --all-extras --group dev
	touch $@
