PYTHON ?= python3
VENV ?= .venv
MODEL ?= ibm-granite/granite-3.1-1b-a400m-instruct
RANKS ?= 2

BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

.PHONY: run test test-slow lint format install

# Answer three prompts with the model's experts split over the ranks.
run: $(INSTALLED)
	PYTHON=$(BIN)/python launch/one_node.sh $(RANKS) generate $(MODEL) --max-new-tokens 64 \
		"What is the capital of France?" \
		"Why is the sky blue? Answer in one sentence." \
		"Translate 'good morning' into Spanish."

test: $(INSTALLED)
	$(BIN)/python -m pytest

# The tests that download a trained model.
test-slow: $(INSTALLED)
	$(BIN)/python -m pytest -m slow

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

format: $(INSTALLED)
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --constraint constraints.txt --editable ".[dev]"
	touch $@
