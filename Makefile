PYTHON ?= python3
VENV ?= .venv
EXTRAS = train,swanlab,wandb,mlflow,deepspeed,megatron,qlora,dev
BIN = $(VENV)/bin

.PHONY: demo test test-slow test-gpu gpu-report test-megatron lint docs install

demo: install
	$(BIN)/raysft train examples/triage/train.yaml

test: install
	@# Hundreds of processes import these, and where Python writes no bytecode each would compile them.
	$(BIN)/python -m compileall -q orchestrator trainers tests/support
	$(BIN)/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder -m "not slow" $(TESTS)

test-slow: install
	$(BIN)/pytest -m slow

test-gpu: install
	RAYSFT_TEST_DEVICE=cuda $(BIN)/pytest tests/gpu

gpu-report: install
	$(BIN)/python -m benchmarks.gpu_report $(OPTIONS)

# The set that GPU users get: Python 3.12, and with it megatron-core 0.19.
PYTHON_312 ?= python3.12
test-megatron:
	$(MAKE) test PYTHON=$(PYTHON_312) VENV=.venv-py312 TESTS="tests/trainers/megatron tests/orchestrator/planning tests/orchestrator/pool/test_placement.py"

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: install
	$(BIN)/python -m scripts.config_reference > docs/config.md

install: $(VENV)/installed

# torch goes first and alone, so that pip takes whichever build this machine is set up for.
$(VENV)/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "raysft needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	@echo "Installing into $(VENV); the first time takes a few minutes."
	$(BIN)/pip install --quiet --upgrade pip
	$(BIN)/pip install --quiet "$$(grep '^torch==' constraints.txt)"
	PYTHONWARNINGS=ignore $(BIN)/pip install --quiet --constraint constraints.txt --editable '.[$(EXTRAS)]'
	@# Tests read real chat templates from this wheel; it is never imported.
	$(BIN)/pip install --quiet --no-deps --upgrade --target $(VENV)/trl-templates trl==1.20.0
	touch $@
