PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := .venv/bin

.PHONY: demo test lint benchmark gpu-check gpu-simulation

demo: .venv/.installed
	$(BIN)/neurosym compare grid

test: .venv/.dev
	$(BIN)/pytest -q -n 2

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: .venv/.benchmark
	$(BIN)/python experiments/loss_speed.py $(ARGS)

# With BIN set to another environment's folder of programs, it installs nothing.
gpu-check: $(if $(filter .venv/bin,$(BIN)),.venv/.dev .venv/.benchmark)
	$(BIN)/python experiments/gpu_check.py $(ARGS)

gpu-simulation: .venv/.dev
	PYTHONPATH=tests $(BIN)/pytest -q -n 2 -p simulated_gpu $(ARGS)

.venv/.installed: pyproject.toml
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "$(TORCH)" -e .
	touch $@

.venv/.dev .venv/.benchmark: .venv/.%: .venv/.installed
	$(BIN)/pip install --quiet -e ".[$*]"
	touch $@
