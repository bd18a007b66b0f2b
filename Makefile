# Every target sets up what it needs in a local virtual environment.
PYTHON ?= python3
PYRO ?= 1.9.2
VENV := .venv
INSTALL := -m pip install --quiet --constraint constraints.txt
# Pyro has a folder for each version, so that one copy of torch serves all.
RUN := PYTHONPATH=$(CURDIR)/$(VENV)/pyro-$(PYRO) $(VENV)/bin/python
READY := $(VENV)/installed $(VENV)/pyro-$(PYRO)/installed

.PHONY: example test lint bench bench-cell2location cell2location

example: $(READY)
	$(RUN) examples/mnist_vae.py $(ARGS)

test: $(READY)
	$(RUN) -m pytest -n auto --maxprocesses 4 --dist worksteal $(ARGS)

lint: $(READY)
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(VENV)/bin/python -m mypy

bench: $(READY) $(VENV)/numpyro-installed
	$(RUN) -m benchmarks $(ARGS)

bench-cell2location: .venv-cell2location/installed
	.venv-cell2location/bin/python -m benchmarks cell2location $(ARGS)

cell2location: .venv-cell2location/installed
	.venv-cell2location/bin/python -m examples.cell2location_recipe $(ARGS)

$(VENV)/installed: setup.cfg constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python $(INSTALL) --editable ".[examples,lightning,test]" pyro-ppl==1.9.2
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
	$(@D)/bin/python -m pip install --quiet --editable ".[cell2location]" torch==2.13.0
	touch $@
