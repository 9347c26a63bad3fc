PYTHON ?= python3
VENV ?= .venv
# Extra arguments for pip, such as 'jax==0.10.2'.
PIN ?=
OPTION_TESTS := tests/test_options.py tests/test_bootstrap_contract.py tests/test_devices.py
DEVICE_TESTS := tests/test_sharding.py tests/test_accelerator.py tests/test_export.py
BIN := $(VENV)/bin

.PHONY: demo test test-options test-devices test-manual lint docs bench h100

demo: $(VENV)/.has-cli
	$(BIN)/regrax fit examples/bank_loans.csv --y npl \
		--x loan_balance receivables loan_count fixed_investment --bootstrap 100000 --seed 0
	@$(BIN)/python examples/resamples_per_second.py

test: $(VENV)/.has-test
	$(BIN)/pytest -q -n 2 --dist loadfile tests --ignore tests/test_manual.py \
		$(addprefix --ignore=,$(OPTION_TESTS) $(DEVICE_TESTS))

# Every call with every pair of options, against the reference; every scheme; and meshes.
# These spend their time compiling, so XLA's optimiser is off.
test-options: $(VENV)/.has-test
	XLA_FLAGS="--xla_backend_optimization_level=0 $(XLA_FLAGS)" JAX_NUM_CPU_DEVICES=2 \
		$(BIN)/pytest -q -n 2 $(OPTION_TESTS)

# Sharded arrays, the accelerator's profile and export.
test-devices: $(VENV)/.has-test
	XLA_FLAGS="--xla_backend_optimization_level=0 $(XLA_FLAGS)" JAX_NUM_CPU_DEVICES=4 \
		$(BIN)/pytest -q -n 2 $(DEVICE_TESTS)

# Every example: in docstrings, the README, the manual and examples/.
test-manual: $(VENV)/.has-test
	$(BIN)/pytest -q -n 2 src tests/test_manual.py

lint: $(VENV)/.has-lint $(VENV)/.has-all
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.has-docs
	$(BIN)/mkdocs build --strict

# These two variables hold OpenBLAS to older kernels, which would slow the peers.
bench: $(VENV)/.has-bench
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python -m benchmarks $(ARGS)

# This installs JAX's CUDA plug-in, so give it a VENV of its own, on Python 3.12.
h100: $(VENV)/.has-h100
	JAX_PLATFORMS=cpu $(BIN)/python -m benchmarks.h100 $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]" $(PIN)
	touch $@
