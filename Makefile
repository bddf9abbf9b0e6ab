# Every file in recipes/ is a target: recipes/phi4_aha.py is `make phi4-aha`. ARGS goes to the command.
PYTHON ?= python3
BIN := .venv/bin
TASKS := help install test test-kills lint docs lock gpu-check bench bench-learning
RECIPES := $(filter-out $(TASKS),$(subst _,-,$(basename $(notdir $(wildcard recipes/[!_]*.py)))))
HAS_CARD := $(shell nvidia-smi -L 2>/dev/null | grep -c '^GPU')
READY := .venv/$(if $(filter 0,$(HAS_CARD)),cpu,gpu).ready

# Without bytecode, every import of Unsloth takes twice as long.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: $(TASKS) $(RECIPES)

help:
	@echo "Train:   $(RECIPES)"
	@echo "Check:   gpu-check test test-kills lint bench bench-learning"
	@echo "Set up:  install docs lock"

install: $(READY)

$(RECIPES): $(READY)
	@$(BIN)/kit train $@ $(ARGS)

gpu-check: $(READY)
	@$(BIN)/kit doctor --train $(ARGS)

test: .venv/dev.ready
	$(BIN)/pytest -q
	$(BIN)/pytest -q --fake-card

test-kills: .venv/dev.ready
	$(BIN)/pytest -m slow tests/test_kills.py $(ARGS)

lint: .venv/dev.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/dev.ready
	@$(BIN)/python -m benchmarks.step $(ARGS)

bench-learning: .venv/dev.ready
	@$(BIN)/python -m benchmarks.learning $(ARGS)

docs: .venv/dev.ready
	$(BIN)/python docs/generate.py

lock: $(BIN)/uv
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --all-extras --no-header --no-annotate \
		pyproject.toml -o requirements.lock

$(BIN)/uv:
	@$(PYTHON) -c 'import sys; sys.exit("grpo-kit needs Python 3.11 or newer: make PYTHON=python3.11" if sys.version_info < (3, 11) else 0)'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv

.venv/gpu.ready: EXTRAS := [gpu]
.venv/dev.ready: EXTRAS := [gpu,dev]
.venv/cpu.ready .venv/gpu.ready .venv/dev.ready: pyproject.toml requirements.lock | $(BIN)/uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python -c requirements.lock -e '.$(EXTRAS)'
	@touch $@
