PYTHON ?= python3
VENV ?= .venv
MODEL ?= ibm-granite/granite-3.1-1b-a400m-instruct
RANKS ?= 2
WORKERS ?= 2
OUTPUT ?= runs/conversions

BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

.PHONY: run finetune test test-slow lint format install

# Answer three prompts with the model's experts split over the ranks.
run: $(INSTALLED)
	PYTHON=$(BIN)/python launch/one_node.sh $(RANKS) generate $(MODEL) --max-new-tokens 64 \
		"What is the capital of France?" \
		"Why is the sky blue? Answer in one sentence." \
		"Translate 'good morning' into Spanish."

# Teach the model to answer unit conversions in JSON, with LoRA on its experts.
finetune: $(INSTALLED)
	PYTHON=$(BIN)/python launch/one_node.sh $(RANKS) train $(MODEL) examples/conversions.jsonl --output $(OUTPUT) \
		--lora-rank 8 --lr 2e-3 --steps 12 --batch-size 4 --seq-len 128 --eval-fraction 0.15

test: $(INSTALLED)
	$(BIN)/python -m pytest --numprocesses $(WORKERS) --dist loadfile --no-loadscope-reorder

# The tests that download a trained model, or take minutes.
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
	$(BIN)/python -m pip install --constraint constraints.txt --editable ".[dev,deepspeed,gguf,logs]"
	touch $@
