# Each target installs what it needs into .venv. PYTHON must be 3.11 or later.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
SUITES ?= forest boosting
PLATFORMS ?= linux-x86_64 linux-aarch64 darwin-arm64 win-amd64
# Wheels reuse what the checkout has compiled.
export QUICKWOOD_KERNELS ?= $(CURDIR)/src/quickwood/__pycache__/kernels

.PHONY: demo test lint benchmark dev kernels wheels

demo: $(VENV)/.base
	$(BIN)/quickwood fit examples/penguins.csv --target species --output penguins.qw
	mkdir -p build
	$(BIN)/quickwood predict penguins.qw examples/penguins.csv --output build/predictions.csv
	head -n 4 build/predictions.csv

test: dev kernels
	$(BIN)/pytest --quiet --numprocesses auto --maxprocesses 4 --dist loadfile $(ARGS)

lint: dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

benchmark: $(VENV)/.peers kernels
	$(BIN)/python -m benchmarks $(SUITES) $(ARGS)

dev: $(VENV)/.dev

kernels: $(VENV)/.base
	$(BIN)/python -m quickwood.runtime.compiler

wheels: $(VENV)/.wheels
	for platform in $(PLATFORMS); do \
	    QUICKWOOD_PLATFORM=$$platform $(BIN)/python -m hatchling build --target wheel || exit; \
	done

$(VENV)/.base: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(INSTALL) "pip>=25.1"
	$(INSTALL) --editable .
	touch $@

$(VENV)/.dev $(VENV)/.peers $(VENV)/.wheels: $(VENV)/.%: $(VENV)/.base
	$(INSTALL) --editable ".[onnx]" --group $*
	touch $@
