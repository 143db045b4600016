PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION)
VENV ?= .venv
JOB ?= offline_hpd
BIN := $(VENV)/bin
TRANSFORMERS4 := $(VENV)/transformers4
# tests/conftest.py orders the modules, longest first.
PYTEST := $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder
# The tests' compilation cache, kept between runs. It is safe to delete.
export JAXDISTILL_TEST_CACHE ?= $(CURDIR)/.jax_cache

.PHONY: quickstart test test-slow test-offline test-reference lint docs benchmark FORCE

quickstart: $(VENV)/.installed
	$(BIN)/python -m jaxdistill.train configs/quickstart.yaml

# Needs neither PyTorch nor a download.
test: $(VENV)/.installed-dev
	$(PYTEST) --ignore tests/reference -m "not slow"

# Whole recipes, kills, several hosts and pods.
test-slow: $(VENV)/.installed-dev
	$(PYTEST) --ignore tests/reference -m slow

# `test` and `test-slow` in one invocation, which shares fixtures and compiled programs.
test-offline: $(VENV)/.installed-dev
	$(PYTEST) --ignore tests/reference

# Compares with PyTorch and transformers, and downloads SmolLM2.
test-reference: $(VENV)/.installed-dev $(VENV)/.installed-reference $(TRANSFORMERS4)/.installed
	JAXDISTILL_TEST_TRANSFORMERS4=$(abspath $(TRANSFORMERS4)) $(PYTEST) tests/reference

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/shellcheck --external-sources --source-path=tpu_scripts tpu_scripts/*.sh tpu_scripts/*.sbatch

# Writes docs/config.md from the schemas.
docs: $(VENV)/.installed
	$(BIN)/python -m docs.make_config

# One module of benchmarks/, as in: make benchmark JOB=on_policy DATA=gsm8k.jsonl
benchmark: $(VENV)/.installed-reference
	$(BIN)/python -m benchmarks.$(JOB) "$(or $(DATA),$(error name a data file: make benchmark DATA=gsm8k.jsonl))"

has_required_version = $(1) --version 2>/dev/null | grep -qF "Python $(PYTHON_VERSION)."

# An environment of another Python version is replaced. Any other directory is not cleared.
$(VENV)/pyvenv.cfg: FORCE
	@if $(call has_required_version,$(BIN)/python); then \
		exit 0; \
	elif $(call has_required_version,$(PYTHON)); then \
		echo "Creating $(VENV) with Python $(PYTHON_VERSION)"; \
		$(PYTHON) -m venv $(if $(wildcard $@),--clear) $(VENV); \
	else \
		echo "error: jaxdistill needs Python $(PYTHON_VERSION), and PYTHON=$(PYTHON) is missing or another version." >&2; \
		echo "Install it with 'uv python install $(PYTHON_VERSION)', 'pyenv install $(PYTHON_VERSION)' or from python.org," >&2; \
		echo "or give its path: make $(MAKECMDGOALS) PYTHON=/path/to/python$(PYTHON_VERSION)" >&2; \
		exit 1; \
	fi

$(VENV)/.installed: pyproject.toml $(VENV)/pyvenv.cfg
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.installed-%: pyproject.toml $(VENV)/pyvenv.cfg
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@

# Not on the import path: only the tests' subprocesses use it, to load exports.
$(TRANSFORMERS4)/.installed: tests/reference/transformers4.txt $(VENV)/pyvenv.cfg
	rm -rf $(TRANSFORMERS4)
	$(BIN)/python -m pip install --quiet --no-deps --target $(TRANSFORMERS4) --requirement $<
	touch $@
