# Each target does its own set-up, in .venv.
PYTHON ?= python3
BIN := .venv/bin
MAKEFLAGS += --jobs=2

.PHONY: setup demo lint pytest test test-kills

setup: .venv/installed

.venv/installed: pyproject.toml setup.py $(wildcard requirements/*.txt)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --editable ".[dev,transformers,ultralytics]"
	@# MMEngine's OpenCV needs libGL, which servers often lack. The headless build is the same module without it.
	$(BIN)/python -c "import cv2" 2>/dev/null || $(BIN)/pip install --quiet --force-reinstall --no-deps opencv-python-headless
	@# pip would compile on one core. A few packages ship files for other versions of Python, which fail.
	$(BIN)/python -m compileall -qq -j 0 .venv/lib 2>/dev/null || true
	touch $@

demo: setup
	$(BIN)/mmconsistent demo --resume

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

test: lint pytest

pytest: setup
	$(BIN)/pytest --numprocesses 2 --dist loadfile --quiet

test-kills: setup
	ALL_KILLS=1 $(BIN)/pytest tests/faults/test_interruptions.py -k test_kill_9 --quiet
