PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

# The tests start hundreds of processes, and each would compile our modules anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test pytest test-all quick lint sanitize soak wheel install

demo: $(INSTALLED)
	$(BIN)/python examples/demo.py

test: lint pytest

pytest: $(INSTALLED)
	$(BIN)/pytest

test-all: lint
	$(BIN)/pytest -m ""

# The tests that start no engine.
quick: $(INSTALLED)
	$(BIN)/pytest -m "not engine and not extended"

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/mypy

sanitize: $(INSTALLED)
	$(BIN)/pytest -m extended tests/release/test_sanitizers.py

soak: $(INSTALLED)
	$(BIN)/python -m tests.release.soak

wheel: $(BIN)/uv
	$(BIN)/uv build --python $(PYTHON)

install: $(INSTALLED)

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt uv

# Compiling now halves the time that each engine takes to start.
$(INSTALLED): pyproject.toml constraints.txt CMakeLists.txt $(wildcard csrc/*) | $(BIN)/uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode \
		--constraints constraints.txt --reinstall-package kvcached \
		--editable ".[vllm,keras,serve,kserve,ray,dev]"
	touch $@
