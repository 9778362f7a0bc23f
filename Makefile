PYTHON ?= python3
BIN := .venv/bin
# timm is installed without torchvision, which cannot be imported beside every torch build.
TIMM := timm==1.0.32

.PHONY: demo test test-download lint gpu-check

demo: .venv/.demo
	$(BIN)/stabilizer collapse gpt

test: .venv/.dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile

test-download: .venv/.dev
	$(BIN)/pytest -m download

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/python .ci/check_source.py

# Uses $(PYTHON) as it is, offline, and installs nothing. On a CPU, try it with ARGS=--reduced.
gpu-check:
	$(PYTHON) recipes/gpu_check.py $(ARGS)

.venv/.demo: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0 -e .
	touch $@

.venv/.dev: .venv/.demo
	$(BIN)/pip install --quiet torch==2.13.0 -e ".[dev]"
	$(BIN)/pip install --quiet --no-deps $(TIMM)
	touch $@
