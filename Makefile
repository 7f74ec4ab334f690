# Each target makes the environment first. Choose another interpreter with `make test PYTHON=python3.12`.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PRODUCT := $(VENV)/.product
READY := $(VENV)/.ready
PYTEST := $(BIN)/pytest --numprocesses=auto --maxprocesses=4 --dist=loadfile

.PHONY: demo test test-slow lint wheel benchmarks

demo: $(PRODUCT)
	$(BIN)/protorail backtest --out=runs/demo
	$(BIN)/protorail plan --out=runs/demo-plan

test: $(READY)
	$(PYTEST) -m "not slow"

test-slow: $(READY)
	$(PYTEST) -m slow

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

wheel: $(READY)
	$(BIN)/python -m pip wheel --no-deps --wheel-dir=dist .

benchmarks: $(READY)
	$(BIN)/python -m pip install --quiet --constraint=requirements.txt --requirement=experiments/benchmarks/requirements.txt
	$(BIN)/python -m experiments.benchmarks.run $(if $(DATA),--data=$(DATA))

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "ProtoRAIL needs Python 3.11 or later; set PYTHON=.")'
	$(PYTHON) -m venv $(VENV)

# Only what the product needs to run, at the pinned versions.
$(PRODUCT): requirements.txt setup.cfg pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint=requirements.txt --editable .
	touch $@

# The extras, the test tools and the linters too.
$(READY): $(PRODUCT)
	$(BIN)/python -m pip install --quiet --requirement=requirements.txt
	touch $@
