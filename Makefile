PYTHON ?= python3
BIN := .venv/bin
WHEELS ?= wheels
PRETEND_GPU := $(BIN)/python -m pytest -q -n 2 -p tests.pretend_gpu.plugin tests/pretend_gpu
OWN_PATH := $(PATH)
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: install demo test test-memory test-cluster lint bench wheels bench-gpu

install: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e .
	touch $@

.venv/.dev: .venv/.installed
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev]'
	$(BIN)/pip install --quiet --no-deps the_well==1.2.0  # only to compare with; its own pins would downgrade others
	touch $@

demo: .venv/.installed
	$(BIN)/eddyline demo

test: .venv/.dev
	$(BIN)/pytest -q -n 2 -m "not cluster" --ignore=tests/pretend_gpu $(ARGS)
	$(PRETEND_GPU) -m "not exhaustive" $(ARGS)

# Every shipped recipe's memory plan, on pretend cards of four sizes.
test-memory: .venv/.dev
	$(PRETEND_GPU) -m exhaustive -rP $(ARGS)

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

# For a node without a network: run this where there is one, and copy the folder along with the checkout.
wheels:
	$(PYTHON) -m pip download --quiet --only-binary=:all: --python-version 3.12 --dest $(WHEELS) \
		$(foreach glibc,2014 _2_24 _2_27 _2_28,--platform manylinux$(glibc)_x86_64) -r tests/bench/wheels.txt
	rm -f $(WHEELS)/numpy-*.whl $(WHEELS)/scipy-*.whl

ifeq ($(wildcard $(WHEELS)/*.whl),)
bench-gpu: .venv/.dev
	$(BIN)/python -m tests.bench.gpu $(ARGS)
else
# With those wheels, it runs on the node's own Python and torch, and installs nothing outside the checkout.
bench-gpu:
	env PATH="$(OWN_PATH)" $(PYTHON) -m pip install --quiet --no-index --no-deps --upgrade --target .bench-packages $(WHEELS)/*.whl
	env PATH="$(OWN_PATH)" PYTHONPATH="$(CURDIR):$(CURDIR)/.bench-packages" $(PYTHON) -m tests.bench.gpu $(ARGS)
endif
