PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
EXTRAS := torch,jax,transformers,images,audio,genomics,ray,s3,gcs,azure,hub,sftp,http

.PHONY: demo test test-checked lint fuzz bench docs test-install test-extras test-versions test-arm

demo: $(VENV)/.core
	$(BIN)/python examples/demo.py

test: $(VENV)/.all
	$(BIN)/python -m pytest

test-checked: $(VENV)/.all
	NUMBA_DISABLE_JIT=1 $(BIN)/python -m pytest @tests/checked.txt

lint: $(VENV)/.all
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

fuzz: $(VENV)/.all
	cd tests && $(BIN)/python -m fuzz
	RAGBAG_FUZZ_CASES=60000 $(BIN)/python -m pytest tests/genomics/test_store.py

bench: $(VENV)/.all
	$(BIN)/python -m benchmarks --publish

docs: $(VENV)/.docs
	$(BIN)/mkdocs build

# These make environments of their own.
test-install:
	PYTHON=$(PYTHON) sh tests/install/clean.sh

test-extras: $(VENV)/.all
	$(BIN)/python -m pytest tests/install/extras.py

test-versions:
	sh tests/install/versions.sh $(VERSIONS)

test-arm:
	PYTHON=$(PYTHON) sh tests/install/arm.sh $(TESTS)

$(VENV)/.core: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet "pip>=25.1"
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.all: $(VENV)/.core
	$(BIN)/python -m pip install --quiet --editable ".[$(EXTRAS)]" --group test --group lint
	touch $@

$(VENV)/.docs: $(VENV)/.core
	$(BIN)/python -m pip install --quiet --group docs
	touch $@
