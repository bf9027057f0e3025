PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test bench

demo: .venv/demo.installed
	$(BIN)/python examples/kmeans.py $(DATA)

test: .venv/test.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p eagre
	$(BIN)/lint-imports
	$(BIN)/pytest

bench: .venv/bench.installed
	$(BIN)/python benchmarks/run.py $(ONLY)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/%.installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@
