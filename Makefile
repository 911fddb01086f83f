PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench docs

demo: .venv/runtime
	$(BIN)/emcli gmm sample_data/heights.csv -k 2

# Compiled first, so that the tests' subprocesses start quickly.
test: .venv/dev
	$(BIN)/python -m compileall -q emcli
	$(BIN)/pytest -q -n auto --dist worksteal

# mypy also checks the docs' Python examples, and that it rejects wrong keywords.
lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p build
	awk '/^```/ { is_python = ($$0 == "```python"); next } is_python' docs/python.md > build/examples.py
	$(BIN)/mypy emcli build/examples.py tests/api/static_types.py
	$(BIN)/lint-imports

# make bench ONLY="steps commands" runs some sections.
bench: .venv/dev
	$(BIN)/python -m compileall -q emcli
	$(BIN)/python -m benchmarks $(ONLY)

docs: .venv/dev
	$(BIN)/python -m scripts.generate_docs

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/runtime: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e .
	$(BIN)/python -m compileall -q emcli
	touch $@

.venv/dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e '.[dev]'
	touch $@ .venv/runtime
