PYTHON ?= python3
BIN := .venv/bin
OUT ?= results/report
# Tests need no GPU build of torch, which is several gigabytes; BUILD.md says how to get a CPU one.
TORCH ?= torch==2.13.0

.PHONY: reproduce test test-slow quick lint docs manual wheel benchmark accelerator

reproduce: .venv/.core
	$(BIN)/iccl reproduce --out=$(OUT)

test: .venv/.dev
	$(BIN)/pytest -q --numprocesses=2 --dist=loadfile -m "not long"

test-slow: .venv/.dev
	$(BIN)/pytest -q --numprocesses=2 --dist=loadfile -m long

quick: .venv/.dev
	$(BIN)/pytest -q --numprocesses=2 --dist=loadfile -m "not slow and not long"

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.dev
	$(BIN)/mkdocs build

manual: .venv/.dev
	$(BIN)/python docs/tools/refresh.py

# Run from inside the clean environment, so that nothing of the checkout can stand in for a file that the wheel lacks.
wheel: | $(BIN)/pip
	rm -rf build/wheel dist
	$(BIN)/pip wheel --quiet --no-deps --wheel-dir=dist .
	$(PYTHON) -m venv build/wheel
	build/wheel/bin/pip install --quiet --no-compile dist/*.whl
	cd build/wheel && bin/iccl reproduce --out=report --only=model_quality,training_loss,language_model --num_prompts=32

benchmark: .venv/.dev
	$(BIN)/pip install --quiet --editable '.[benchmark]'
	$(BIN)/python benchmarks/waiting.py
	$(BIN)/python benchmarks/theory.py
	$(BIN)/python benchmarks/mapped_gradients.py
	$(BIN)/python benchmarks/training.py
	$(BIN)/python benchmarks/launches.py
	$(BIN)/python benchmarks/networks.py
	$(BIN)/python benchmarks/llm.py

accelerator: .venv/.dev
	$(BIN)/pip install --quiet --editable '.[cuda]'
	$(BIN)/python benchmarks/accelerator.py --out=results/accelerator

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.core: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet '$(TORCH)'
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@ .venv/.core
