# `make train` and `make test` build .venv when it is missing or out of date.
PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
XLA := .venv-xla
AUTOMODEL := .venv-automodel
MEGATRON := .venv-megatron
MEGATRON_PYTHON ?= python3.12

.PHONY: train test test-quick lint style types pytest format setup xla automodel megatron

# Settings go in ARGS: make train ARGS="optim=adamw trainer.max_steps=100"
train: setup
	$(BIN)/python train.py $(ARGS)

# mypy uses one core, so it runs beside the tests.
test: style
	$(MAKE) --no-print-directory -j 2 types pytest

test-quick:
	$(MAKE) --no-print-directory test ARGS="-m 'not slow'"

# The tests start hundreds of processes, which share the bytecode that the first one writes.
pytest: setup
	PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest -n 2 --dist loadgroup --no-loadscope-reorder $(ARGS)

lint: style types

style: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache --no-logo

types: setup
	$(BIN)/mypy

format: setup
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

setup: $(READY)

$(READY): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or newer is needed: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt -e '.[dev]'
	touch $@

# torch_xla is built for one torch and links to libpython. The package runs from the source tree here, as it
# asks for a newer torch.
xla: $(XLA)/.ready
	libdir=$$($(XLA)/bin/python -c 'import sysconfig; print(sysconfig.get_config_var("LIBDIR"))') && \
	LD_LIBRARY_PATH=$$libdir$${LD_LIBRARY_PATH:+:$$LD_LIBRARY_PATH} PJRT_DEVICE=CPU PYTHONPATH=. \
	$(XLA)/bin/python scripts/check_xla.py

$(XLA)/.ready: Makefile constraints.txt
	test -x $(XLA)/bin/pip || $(PYTHON) -m venv $(XLA)
	$(XLA)/bin/python -m pip install --quiet --disable-pip-version-check torch==2.9.0 torch_xla==2.9.0 \
		$$(grep -E '^(accelerate|numpy)==' constraints.txt)
	touch $@

# AutoModel is installed without its dependencies, since some of them need a GPU. These are the ones it imports here.
automodel: $(AUTOMODEL)/.ready
	$(AUTOMODEL)/bin/python -m scripts.check_automodel.check

$(AUTOMODEL)/.ready: Makefile constraints.txt
	test -x $(AUTOMODEL)/bin/pip || $(PYTHON) -m venv $(AUTOMODEL)
	$(AUTOMODEL)/bin/python -m pip install --quiet --disable-pip-version-check transformers==5.18.0 \
		datasets==5.2.0 torchao==0.18.0 torchdata==0.11.0 $$(grep -E '^(numba|numpy|pillow|psutil|torch)==' constraints.txt)
	$(AUTOMODEL)/bin/python -m pip install --quiet --disable-pip-version-check --no-deps nemo-automodel==0.7.0
	touch $@

# Megatron-LM's training loop comes with megatron-core 0.21, which needs Python 3.12.
megatron: $(MEGATRON)/.ready
	$(MEGATRON)/bin/python -m pytest tests/integrations/test_megatron*.py $(ARGS)
	$(MEGATRON)/bin/python -m pytest tests/megatron_lm/test_*.py $(ARGS)

$(MEGATRON)/.ready: Makefile constraints.txt
	test -x $(MEGATRON)/bin/pip || $(MEGATRON_PYTHON) -m venv $(MEGATRON)
	$(MEGATRON)/bin/python -m pip install --quiet --disable-pip-version-check -c constraints.txt \
		torch megatron-core einops numba omegaconf psutil pytest pyyaml tqdm
	touch $@
