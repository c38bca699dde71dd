PYTHON ?= python3
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: install demo test test-cluster lint bench bench-gpu

install: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e .
	touch $@

.venv/.dev: .venv/.installed
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@

demo: .venv/.installed
	$(BIN)/eddyline demo

test: .venv/.dev
	$(BIN)/pytest -q -n 2 -m "not cluster" $(ARGS)

# Needs root on Debian 12: it installs Slurm and boots two nodes in private network namespaces.
test-cluster: .venv/.dev
	$(BIN)/python -m tests.cluster.boot $(BIN)/pytest -q -m cluster tests/cluster $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.dev
	$(BIN)/python -m tests.bench $(ARGS)

bench-gpu: .venv/.dev
	$(BIN)/python -m tests.bench gpu
