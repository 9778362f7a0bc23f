PYTHON ?= python3
BIN := .venv/bin
# timm is installed without torchvision, which cannot be imported beside every torch build.
TIMM := timm==1.0.32
TRITON := "triton==3.6.0; sys_platform == 'linux'"
PYTEST := pytest -n 2 --dist loadfile

.PHONY: demo test test-slow test-cuda test-download test-sharded test-versions lint gpu-check

# ARGS go to the command, as in: make demo ARGS="--data my.txt"
demo: .venv/.demo
	$(BIN)/stabilizer collapse gpt $(ARGS)

test: .venv/.dev
	OMP_NUM_THREADS=1 $(BIN)/$(PYTEST)

test-slow: .venv/.dev test-cuda
	OMP_NUM_THREADS=1 $(BIN)/$(PYTEST) -m slow

# The CUDA tests on a pretend device, which needs g++ and no GPU.
test-cuda: .venv/.dev
	OMP_NUM_THREADS=1 $(BIN)/$(PYTEST) -p tests.cuda.pretend.plugin -m "cuda and not real_gpu"

test-download: .venv/.dev
	$(BIN)/pytest -m download

# Every sharded stack, on up to four processes. DeepSpeed compiles a small extension, so it needs g++.
test-sharded: .venv/.sharded
	PATH="$(CURDIR)/$(BIN):$$PATH" OMP_NUM_THREADS=1 $(BIN)/pytest -m sharded tests/sharded $(ARGS)

# The tests on the oldest versions that pyproject.toml allows, and on the newest. Each takes several GB.
test-versions: test-lowest-direct test-highest

test-lowest-direct test-highest: test-%: .venv/%/.dev
	OMP_NUM_THREADS=1 .venv/$*/bin/$(PYTEST) $(ARGS)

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
	$(BIN)/pip install --quiet torch==2.13.0 $(TRITON) -e ".[dev]"
	$(BIN)/pip install --quiet --no-deps $(TIMM)
	touch $@

.venv/.sharded: .venv/.dev
	DS_ACCELERATOR=cpu $(BIN)/pip install --quiet torch==2.13.0 -e ".[sharded]"
	touch $@

.venv/%/.dev: pyproject.toml | .venv/.dev
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python .venv/$*
	$(BIN)/uv pip install --quiet --python .venv/$* --resolution $* -e ".[hf,vision]"
	$(BIN)/uv pip install --quiet --python .venv/$* -e ".[dev]"
	$(BIN)/uv pip install --quiet --python .venv/$* --no-deps $(TIMM)
	touch $@
