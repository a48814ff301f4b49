PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint bench gallery reference

demo: $(VENV)/.base
	$(BIN)/pathalg demo

test: $(VENV)/.dev
	$(BIN)/pytest -n 2 --dist loadgroup -q -rs --durations=10

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: $(VENV)/.dev
	$(BIN)/python benchmarks/speed.py

gallery: $(VENV)/.base
	$(BIN)/python renderings/rebuild.py

reference: $(VENV)/.base
	$(BIN)/python docs/rebuild.py

# Development pins torch. The package itself takes a wide range.
$(VENV)/.base: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q torch==2.13.0 -e ".[draw]"
	touch $@

$(VENV)/.dev: $(VENV)/.base
	$(BIN)/pip install -q -e ".[test,lint]"
	touch $@
