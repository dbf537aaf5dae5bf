PYTHON ?= python3
VENV ?= .venv
BUILD_INPUTS := pyproject.toml setup.py $(wildcard jaxgmm/core/kernel/*.h jaxgmm/core/kernel/*.cc)

.PHONY: demo test lint

demo: $(VENV)/installed
	$(VENV)/bin/jaxgmm evaluate

test: $(VENV)/installed-dev
	$(VENV)/bin/pytest -q -n 2

lint: $(VENV)/installed-dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

$(VENV)/bin/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: $(BUILD_INPUTS) | $(VENV)/bin/python
	$(VENV)/bin/python -m pip install --quiet --editable .
	touch $@

$(VENV)/installed-dev: $(BUILD_INPUTS) | $(VENV)/bin/python
	$(VENV)/bin/python -m pip install --quiet --editable ".[dev]"
	touch $@ $(VENV)/installed
