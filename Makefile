PYTHON ?= python3
VENV ?= .venv
NEWEST_VENV ?= .venv-newest
MODEL ?= ibm-granite/granite-3.1-1b-a400m-instruct
RANKS ?= 2
WORKERS ?= 2
OUTPUT ?= runs/conversions

BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
PACKAGE := ".[dev,datasets,deepspeed,gguf,json,logs,serve,wandb]"
SUITE := -m pytest --numprocesses $(WORKERS) --dist loadfile --no-loadscope-reorder

.PHONY: run finetune test test-slow test-newest lint format install install-newest

# Answer three prompts with the model's experts split over the ranks.
run: $(INSTALLED)
	PYTHON=$(BIN)/python launch/one_node.sh $(RANKS) generate $(MODEL) --max-new-tokens 64 \
		"What is the capital of France?" \
		"Why is the sky blue? Answer in one sentence." \
		"Translate 'good morning' into Spanish."

# Teach the model to answer unit conversions in JSON, with LoRA.
finetune: $(INSTALLED)
	PYTHON=$(BIN)/python launch/one_node.sh $(RANKS) train $(MODEL) examples/conversions.jsonl --output $(OUTPUT) \
		--lora-rank 8 --lr 2e-3 --steps 12 --batch-size 4 --seq-len 128 --eval-fraction 0.15

test: $(INSTALLED)
	$(BIN)/python $(SUITE)

# The same tests on what a plain `pip install` takes today.
test-newest: install-newest
	$(NEWEST_VENV)/bin/python $(SUITE)

# The tests that download a trained model, or take minutes.
test-slow: $(INSTALLED)
	$(BIN)/python -m pytest -m slow

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

format: $(INSTALLED)
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --constraint constraints.txt --editable $(PACKAGE)
	touch $@

# Runs every time, and upgrades indirect dependencies too, so that it finds each new release.
install-newest:
	$(PYTHON) -m venv $(NEWEST_VENV)
	$(NEWEST_VENV)/bin/python -m pip install --upgrade --upgrade-strategy eager --editable $(PACKAGE)
