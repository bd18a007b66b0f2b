# Every target sets up what it needs in a local virtual environment.
PYTHON ?= python3
# The newest that runs here.
NEWEST_PYTHON ?= $(firstword $(foreach python,python3.14 python3.13 python3.12,$(shell $(python) -c "print('$(python)')" 2>/dev/null)) $(PYTHON))
PYRO ?= 1.9.2
DEVICE ?= cuda
VENV := .venv
INSTALL := -m pip install --quiet --constraint constraints.txt
# Pyro has a folder for each version, so that one copy of torch serves all.
RUN := PYTHONPATH=$(CURDIR)/$(VENV)/pyro-$(PYRO) $(VENV)/bin/python
PYTEST := -m pytest -n auto --maxprocesses 4 --dist worksteal
READY := $(VENV)/installed $(VENV)/pyro-$(PYRO)/installed

.PHONY: example example-vae test test-all test-old-pyro test-newest-torch test-compilers test-cell2location lint docs gpu-check bench bench-cell2location bench-packages cell2location

example: $(READY)
	$(RUN) examples/regression.py $(ARGS)

example-vae: $(READY)
	$(RUN) examples/mnist_vae.py $(ARGS)

test: $(READY)
	$(RUN) $(PYTEST) $(ARGS)

test-all: $(READY)
	$(RUN) $(PYTEST) --exhaustive $(ARGS)

# Only the tests that lean on Pyro's internals, which is where its versions differ.
test-old-pyro:
	$(MAKE) test PYRO=1.9.1 ARGS="$(ARGS) -m 'not inductor and not slow' \
		tests/internal tests/functional tests/optim tests/objectives/test_elbo.py tests/test_docs.py"

# What `pip install` gives a new user of the newest Python.
# It can be several gigabytes, so it has its own environment.
test-newest-torch:
	$(NEWEST_PYTHON) -m venv --clear .venv-newest
	.venv-newest/bin/python -m pip install --quiet --upgrade --editable ".[examples,lightning,nuts,test]" torch
	.venv-newest/bin/python $(PYTEST) $(ARGS)

# The C back end with the compiler from pip, and built by it for Arm. Some runs need qemu-aarch64.
test-compilers: $(READY)
	$(VENV)/bin/python $(INSTALL) --editable ".[compiler]"
	CC="$(CURDIR)/$(VENV)/bin/python -m ziglang cc" $(RUN) $(PYTEST) --exhaustive tests/jit/backends/test_c_*.py $(ARGS)

test-cell2location: .venv-cell2location/installed
	.venv-cell2location/bin/python -m pytest tests/scvi_tools $(ARGS)

lint: $(READY)
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(VENV)/bin/python -m mypy
	$(VENV)/bin/lint-imports --no-cache

docs: $(READY)
	$(RUN) -m mkdocs build --strict

# This one alone sets up nothing: it uses the environment of $(PYTHON) as it is.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check --device $(DEVICE) $(ARGS)

bench: $(READY) $(VENV)/numpyro-installed
	$(RUN) -m benchmarks $(ARGS)

bench-cell2location: .venv-cell2location/installed
	.venv-cell2location/bin/python -m benchmarks cell2location cell2location-waiting cell2location-convergence $(ARGS)
	.venv-cell2location/bin/python -m benchmarks.pipeline

# Other people's packages under the launcher. ARGS may name some.
bench-packages: .venv-packages/installed
	.venv-packages/bin/python -m benchmarks.packages $(ARGS)

cell2location: .venv-cell2location/installed
	.venv-cell2location/bin/python -m examples.cell2location_recipe $(ARGS)

$(VENV)/installed: setup.cfg constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python $(INSTALL) --editable ".[arviz,docs,examples,lightning,nuts,test]" pyro-ppl==1.9.2
	touch $@

$(VENV)/pyro-%/installed: $(VENV)/installed
	$(VENV)/bin/python $(INSTALL) --no-deps --upgrade --target $(@D) pyro-ppl==$*
	touch $@

$(VENV)/numpyro-installed: $(VENV)/installed
	$(VENV)/bin/python $(INSTALL) --editable ".[numpyro]"
	touch $@

# cell2location needs older libraries than constraints.txt has.
.venv-cell2location/installed: setup.cfg
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --editable ".[cell2location,test]" torch==2.13.0
	touch $@

.venv-packages/installed: setup.cfg $(wildcard benchmarks/packages/*.txt)
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --editable ".[cell2location]" torch==2.13.0 \
		--requirement benchmarks/packages/requirements.txt
	$(@D)/bin/python -m pip install --quiet --no-deps --ignore-requires-python \
		--requirement benchmarks/packages/no-deps.txt
	touch $@
