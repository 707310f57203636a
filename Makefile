# Each target first sets up .venv with the tested versions. Example: make train ARGS="seed=3"
PYTHON ?= python3
BIN := .venv/bin

.PHONY: train quick test lint wheel-check extras-check

train: .venv/.train
	$(BIN)/python train.py $(ARGS)

QUICK := tests/replay tests/memory tests/agents tests/graphs \
	tests/released/test_formats.py tests/released/test_objects.py
SLOW := interpreted or sm90 or trial or ten_thousand or dataloader or many_small_rows

quick: .venv/.dev
	$(BIN)/python -m pytest -q -n 2 --dist worksteal -m "not gpu" -k "not ($(SLOW))" $(QUICK) $(ARGS)

test: .venv/.dev
	$(BIN)/python -m pytest -n 2 --dist worksteal $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

wheel-check: .venv/.dev
	.ci/install-check $(BIN)/python

# Not in CI, and without .venv. Example: make extras-check ARGS="brax playground"
extras-check:
	PYTHON=$(PYTHON) .ci/extras-check $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.train: EXTRAS := atari,mujoco,minigrid,cudnn,video,report
.venv/.dev: EXTRAS := dev
.venv/.train .venv/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt --editable ".[$(EXTRAS)]"
	@# pip compiles on one core. Like pip, ignore the files that are for another Python.
	$(BIN)/python -W ignore -m compileall -qq -j 0 -x /tests/ .venv/lib || true
	touch $@
