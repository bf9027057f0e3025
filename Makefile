PYTHON ?= python3
CUDA ?= cuda12
COMMA := ,
BIN := .venv/bin

.PHONY: demo test test-gpu bench bench-gpu

demo: .venv/demo.installed
	$(BIN)/python examples/kmeans.py $(DATA)

test: .venv/tests.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p eagre
	$(BIN)/lint-imports
	$(BIN)/pytest
	$(BIN)/pytest tests/cluster

test-gpu: .venv/tests.installed
	$(BIN)/pytest -m gpu --real-gpu

bench: .venv/bench.installed
	$(BIN)/python benchmarks/run.py $(ONLY)

bench-gpu: .venv/tests.installed
	$(BIN)/python benchmarks/gpu.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/%.installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@

# CuPy imports without a GPU, which lets the tests check every name that the kernels use.
.venv/tests.installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[test$(if $(filter Linux,$(shell uname)),$(COMMA)$(CUDA))]'
	touch $@
