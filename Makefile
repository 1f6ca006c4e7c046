# `make demo` and `make test` set up .venv on first use.
# `make test PYTHON=python3` uses an existing environment as it is, and needs no network.

ifeq ($(origin PYTHON), command line)
export PYTHONPATH := $(CURDIR)/src$(if $(PYTHONPATH),:$(PYTHONPATH))
else
PYTHON := .venv/bin/python
READY := .venv/.ready
endif

# Any recent PyTorch will do with a GPU, and PyPI's is built for CUDA.
GPU := $(shell nvidia-smi -L 2>/dev/null | grep '^GPU')
TORCH ?= $(if $(GPU),torch>=2.11,torch==2.13.0)
WORKERS ?= logical
ARGS ?=
INSTALL := -m pip install --quiet --disable-pip-version-check
FIELD ?= build/field

.PHONY: demo test benchmark field lint format setup setup-ci clean

demo: $(READY)
	$(PYTHON) examples/demo.py

test: $(READY)
	$(PYTHON) -m pytest -q -n $(WORKERS) --maxprocesses 8 --dist worksteal $(ARGS)

# Needs a GPU, and matplotlib for the chart.
benchmark: $(READY)
	$(PYTHON) benchmarks/gpu/run.py --chart docs/speed.svg $(ARGS)

# With a GPU it times every workload beside its own compiler. With none it compiles them all for sm_90.
field: $(READY) $(FIELD)/libraries.tar.xz
	$(PYTHON) benchmarks/field/run.py --libraries $(FIELD)/libraries.tar.xz --out $(FIELD)/out \
		$(if $(GPU),--peer,--compile-only) $(ARGS)

$(FIELD)/libraries.tar.xz: benchmarks/field/sources.toml | $(READY)
	$(PYTHON) benchmarks/field/gather.py $(FIELD) --downloads $(FIELD)/downloads $(if $(GPU),--peer)

lint: $(READY)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	$(PYTHON) -c 'from importlinter.cli import lint_imports_command; lint_imports_command()'

format: $(READY)
	$(PYTHON) -m ruff check --fix-only .
	$(PYTHON) -m ruff format .

setup: $(READY)

.venv/.ready: pyproject.toml src/tegula_dropin.pth
	@python3 -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Tegula needs Python 3.11 or later")'
	test -x .venv/bin/pip || python3 -m venv .venv
	.venv/bin/python $(INSTALL) '$(TORCH)' --editable '.[cuda,dev,field]'
	touch $@

# What only a few tests need: JAX and Ray, the latest Python, and the oldest NumPy.
setup-ci: .venv/.libraries .venv/python3.14/.ready .venv/numpy1/.ready

.venv/.libraries: .venv/.ready
	.venv/bin/python $(INSTALL) --no-compile jax 'ray>=2.40'
	touch $@

.venv/python3.14/.ready: pyproject.toml src/tegula_dropin.pth
	test -x $(@D)/bin/pip || micromamba create --quiet --yes --prefix $(CURDIR)/$(@D) --channel conda-forge python=3.14 pip
	$(@D)/bin/python $(INSTALL) pytest --editable .
	touch $@

.venv/numpy1/.ready: pyproject.toml src/tegula_dropin.pth
	test -x $(@D)/bin/pip || python3 -m venv $(@D)
	$(@D)/bin/python $(INSTALL) pytest 'numpy==1.26.*' --editable .
	touch $@

clean:
	rm -rf .venv build dist .hypothesis .import_linter_cache .mypy_cache .pytest_cache .ruff_cache
