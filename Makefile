PYTHON ?= python3
SECONDS ?= 60
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
BIN := .venv/bin
NEWEST := .cache/newest
QUICK := -q -n auto --maxprocesses 4 --ignore tests/wide

.PHONY: serve test test-wide test-newest fuzz lint bench

serve: .venv/.base  ## Serve MODEL on 127.0.0.1:8000; ARGS takes more flags
	$(BIN)/foreword serve $(MODEL) $(ARGS)

test: lint  ## Lint, types, import direction and the quick tests
	$(BIN)/pytest $(QUICK)

test-wide: .venv/.wide  ## Tests that need the corpus (FOREWORD_TEST_DATA), the Hub or other programs
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadfile -m wide

test-newest: .venv/.dev  ## The quick tests and the C example on Python 3.13, with the newest transformers and the rest
	$(BIN)/uv venv --quiet --clear --python "$$(.ci/python 3.13)" $(NEWEST)
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(NEWEST) --editable '.[dev]'
	$(NEWEST)/bin/pytest $(QUICK)
	$(NEWEST)/bin/pytest -q -m wide tests/wide/capi/test_programs.py::test_the_example

fuzz: .venv/.dev  ## Each fuzz target for SECONDS, so about 9 minutes in all; ARGS may name some
	$(BIN)/pip install --quiet --constraint constraints.txt atheris schemathesis
	$(BIN)/python -m tests.fuzz $(SECONDS) $(ARGS)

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
