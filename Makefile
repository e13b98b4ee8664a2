PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# pip compiles nothing, so the first import has to keep its bytecode.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-gpu test-oldest lint

$(VENV)/ready: pyproject.toml constraints.txt boot/colo_plugin_boot.py
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile -c constraints.txt torch
	$(BIN)/pip install --quiet --no-compile -c constraints.txt -e ".[dev]" $(PINS)
	touch $@

# Two ranks need two GPUs, or none. A machine with one GPU runs one rank on it.
demo: $(VENV)/ready
	config=$$($(BIN)/python -c 'import torch; print("auto" if torch.cuda.device_count() == 1 else "colo")') && \
	$(BIN)/accelerate launch --config configs/$$config.yaml recipes/finetune.py

# A file's tests share their oracles, so each file stays in one process. The cuda tests have to stay last.
test: $(VENV)/ready
	$(BIN)/pytest -q -n 2 --dist loadfile --no-loadscope-reorder

# It installs nothing, so that it works with no network. A failed benchmark does not keep the tests from running.
test-gpu: GPU_PYTHON = $(or $(wildcard $(BIN)/python),$(PYTHON))
test-gpu:
	$(GPU_PYTHON) -m benchmarks.one_gpu; status=$$?; \
	$(GPU_PYTHON) -m pytest -q -rfEs -m cuda tests/cuda && exit $$status

test-oldest:
	$(MAKE) VENV=$(VENV)-oldest PINS="transformers==5.17.0 accelerate==1.15.0" test

lint: $(VENV)/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
