# Each target but `gpu` sets up what it needs in .venv.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint bench fuzz gpu

demo: $(VENV)/with-base
	$(BIN)/python examples/demo.py

test: lint
	OMP_WAIT_POLICY=PASSIVE $(BIN)/python -m pytest -q -n auto --dist worksteal

lint: $(VENV)/with-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/with-bench
	$(BIN)/python -m benchmarks.run --json benchmarks/figures.json --plot benchmarks/figures.png
	$(BIN)/python -m benchmarks.costs

# Uses the Python on the path as it is: it installs and downloads nothing.
gpu:
	$(PYTHON) -m benchmarks.gpu

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/with-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable "$(if $(filter base,$*),.,.[$*])"
	touch $@
