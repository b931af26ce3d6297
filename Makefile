PYTHON ?= python3
BIN := .venv/bin
OUT ?= results/report
# Tests need no GPU build of torch, which is several gigabytes; BUILD.md says how to get a CPU one.
TORCH ?= torch==2.13.0

.PHONY: reproduce test lint benchmark

reproduce: .venv/.core
	$(BIN)/iccl reproduce --out=$(OUT)

test: .venv/.dev
	$(BIN)/pytest -q --numprocesses=2 --dist=loadfile

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: .venv/.dev
	$(BIN)/python benchmarks/training.py

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.core: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet '$(TORCH)'
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@ .venv/.core
