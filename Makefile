# Every file in recipes/ is a target: recipes/phi4_aha.py is `make phi4-aha`. ARGS goes to the command.
PYTHON ?= python3
UV_ARGS := --compile-bytecode
VENV := .venv
BIN := $(VENV)/bin
TASKS := help install test test-quick test-slow test-cpu-path test-gpu-path test-t4 test-4090 test-kills test-families test-verdicts lint docs lock gpu-check bench bench-learning bench-selection bench-streaming bench-defaults bench-gpu-work bench-carrying bench-endpoint bench-teacher bench-retention bench-gsm8k
RECIPES := $(filter-out $(TASKS),$(subst _,-,$(basename $(notdir $(wildcard recipes/[!_]*.py)))))
HAS_GPU := $(shell nvidia-smi -L 2>/dev/null | grep -c '^GPU')
READY := $(VENV)/$(if $(filter 0,$(HAS_GPU)),cpu,gpu).ready

# Without bytecode, every import of Unsloth takes twice as long.
unexport PYTHONDONTWRITEBYTECODE
# A notebook's shell names a Matplotlib backend that only its kernel has.
unexport MPLBACKEND

.PHONY: $(TASKS) $(RECIPES)

help:
	@echo "Train:   $(RECIPES)"
	@echo "Check:   gpu-check test-quick test test-slow test-kills test-families test-verdicts lint"
	@echo "Time:    bench bench-learning bench-selection bench-streaming bench-defaults bench-gpu-work bench-carrying bench-endpoint bench-teacher bench-retention bench-gsm8k"
	@echo "Set up:  install docs lock"

install: $(READY)

$(RECIPES): $(READY)
	@$(BIN)/kit train $@ $(ARGS)

gpu-check: $(READY)
	@$(BIN)/kit doctor --train $(ARGS)

# Tiny models gain nothing from a second thread, so the parts run two at a time, with one each.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -q
TWO_AT_A_TIME := --no-print-directory --jobs 2 --output-sync=target
PARTS := test-cpu-path test-4090 test-t4 test-quick

test: $(VENV)/dev.ready
	@$(MAKE) $(TWO_AT_A_TIME) $(PARTS)

test-slow: $(VENV)/dev.ready
	@$(MAKE) $(TWO_AT_A_TIME) $(PARTS) PYTEST='$(PYTEST) -m slow'

test-gpu-path: test-t4 test-4090

test-quick: $(VENV)/dev.ready
	$(PYTEST) --quick -n logical --maxprocesses 4 --dist worksteal $(ARGS)

test-cpu-path: $(VENV)/dev.ready
	$(PYTEST) $(ARGS)

test-t4 test-4090: test-%: $(VENV)/dev.ready
	$(PYTEST) --gpu $* $(ARGS)

test-kills: $(VENV)/dev.ready
	$(BIN)/pytest -m exhaustive tests/cpu_path/test_kills.py $(ARGS)

test-families: $(VENV)/dev.ready
	$(PYTEST) --gpu t4 -m '' tests/gpu_path/test_families.py $(ARGS)
	$(PYTEST) --gpu 4090 -m '' tests/gpu_path/test_families.py $(ARGS)

test-verdicts: $(VENV)/dev.ready
	$(PYTEST) --quick -s -m exhaustive tests/unit/evaluation/test_false_verdicts.py $(ARGS)

lint: $(VENV)/dev.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/dev.ready
	@$(BIN)/python -m benchmarks.step $(ARGS)

bench-learning: $(VENV)/dev.ready
	@$(BIN)/python -m benchmarks.learning $(ARGS)

bench-selection: $(VENV)/dev.ready
	@$(BIN)/python -m benchmarks.selection $(ARGS)

bench-streaming: $(VENV)/dev.ready
	@$(BIN)/python -m benchmarks.streaming $(ARGS)

bench-defaults: $(VENV)/dev.ready
	@$(BIN)/python -m benchmarks.defaults $(ARGS)

bench-gpu-work: $(VENV)/dev.ready
	@$(BIN)/python -m benchmarks.gpu_work $(ARGS)

bench-endpoint: $(VENV)/dev.ready
	@$(BIN)/python -m benchmarks.endpoint $(ARGS)

bench-teacher: $(VENV)/dev.ready
	@$(BIN)/python -m benchmarks.teacher $(ARGS)

bench-retention: $(VENV)/dev.ready
	@$(BIN)/python -m benchmarks.retention $(ARGS)

bench-carrying: $(VENV)/dev.ready
	@$(BIN)/python -m benchmarks.carrying $(ARGS)

bench-gsm8k: $(VENV)/gpu.ready
	@$(BIN)/python -m benchmarks.learning --recipe qwen-gsm8k-fast --target 0.77 --every 10 --seeds 1 $(ARGS)

docs: $(VENV)/dev.ready
	$(BIN)/python docs/generate.py

lock: $(BIN)/uv
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --all-extras --no-header --no-annotate \
		pyproject.toml -o requirements.lock
	@$(MAKE) --no-print-directory $(VENV)/dev.ready
	$(BIN)/python scripts/library_tables.py

# Colab's Python has pip but no ensurepip, which `python -m venv` needs and `uv venv` does not.
$(BIN)/uv:
	@$(PYTHON) -c 'import sys; sys.exit("grpo-kit needs Python 3.11 or newer: make PYTHON=python3.11" if sys.version_info < (3, 11) else 0)'
	@if $(PYTHON) -c 'import ensurepip' 2>/dev/null; then \
		$(PYTHON) -m venv $(VENV); \
	elif $(PYTHON) -c 'import pip' 2>/dev/null; then \
		$(PYTHON) -m pip install --quiet --upgrade --target $(VENV)/first uv && \
		$(VENV)/first/bin/uv venv --quiet --seed --allow-existing --python $(PYTHON) $(VENV) && rm -r $(VENV)/first; \
	else \
		echo "$(PYTHON) has neither ensurepip nor pip: apt install python3-venv" >&2; exit 1; \
	fi
	$(BIN)/pip install --quiet uv

$(VENV)/gpu.ready: EXTRAS := [gpu]
# The xformers that pip finds has no kernels. Unsloth fetches the one that matches torch, and skips it if it cannot.
$(VENV)/gpu.ready: AFTER_INSTALL := -$(BIN)/unsloth install-kernels xformers
$(VENV)/dev.ready: EXTRAS := [gpu,dev]
$(VENV)/cpu.ready $(VENV)/gpu.ready $(VENV)/dev.ready: pyproject.toml requirements.lock | $(BIN)/uv
	$(BIN)/uv pip install --quiet $(UV_ARGS) --python $(BIN)/python -c requirements.lock -e '.$(EXTRAS)'
	$(AFTER_INSTALL)
	@touch $@
