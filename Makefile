PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
BIN := .venv/bin

.PHONY: serve test test-wide lint bench

serve: .venv/.base  ## Serve MODEL on 127.0.0.1:8000; ARGS takes more flags
	$(BIN)/foreword serve $(MODEL) $(ARGS)

test: lint  ## Lint, types, import direction and the quick tests
	$(BIN)/pytest -q -n auto --maxprocesses 4 --ignore tests/wide

test-wide: .venv/.wide  ## Tests that need the corpus (FOREWORD_TEST_DATA), the Hub or other programs
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadfile -m wide

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.dev  ## Side by side with the peers; needs FOREWORD_TEST_DATA
	$(BIN)/python -m benchmarks $(ARGS)

.venv/.base: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

.venv/.dev: .venv/.base
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

.venv/.wide: .venv/.dev
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[wide]'
	$(BIN)/pip install --quiet --constraint constraints.txt --no-deps xgrammar
	touch $@
