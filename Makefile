# Each target sets up its own environment under .venvs/. `PYTHON=python3.15` picks the interpreter.
PYTHON ?= $(shell command -v python$$(cat .python-version) || echo python3)
ENVS := .venvs/$(shell $(PYTHON) -c "import sys; print(sys.implementation.cache_tag)")
# One more than the CPUs, because a cluster test often waits for a timeout.
TEST_PROCESSES ?= $(shell $(PYTHON) -c "import os; print(os.process_cpu_count() + 1)")
KERNEL_TESTS := tests/binning tests/tree tests/losses tests/model tests/forest/test_determinism.py \
	tests/boosting/test_determinism.py tests/estimators/test_ranker.py

# The tests start many processes, and each would compile the project's bytecode again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: test test-suite test-bounds lint demo bench clean

# The runs overlap, because test processes often wait for a cluster or for the compiler lock.
test: $(ENVS)/test/installed
	$(MAKE) --jobs=3 --no-print-directory lint test-suite test-bounds

# One process imports everything first. Otherwise all of them would compile the same bytecode.
$(ENVS)/test/imported: $(ENVS)/test/installed
	$(ENVS)/test/bin/pytest --collect-only -qqq -p no:cacheprovider
	touch $@

test-suite: $(ENVS)/test/imported
	$(ENVS)/test/bin/pytest -n $(TEST_PROCESSES) --dist worksteal -k 'not generic_cpu'

# A warm cache would ignore the bounds checks, so this run compiles into a separate cache. Compiling
# takes most of its time, so it optimizes less. It targets a generic CPU, so that the tests that
# compare that CPU with this one need no third cache.
test-bounds: $(ENVS)/test/imported
	NUMBA_BOUNDSCHECK=1 NUMBA_CPU_NAME=generic NUMBA_OPT=1 NUMBA_LOOP_VECTORIZE=0 \
		NUMBA_CACHE_DIR=$(abspath $(ENVS))/test/checked-kernels \
		$(ENVS)/test/bin/pytest -qq -p no:cacheprovider $(KERNEL_TESTS)

lint: $(ENVS)/test/installed
	$(ENVS)/test/bin/ruff check
	$(ENVS)/test/bin/ruff format --check
	$(ENVS)/test/bin/mypy
	$(ENVS)/test/bin/lint-imports

demo: $(ENVS)/demo/installed
	$(ENVS)/demo/bin/python examples/flights.py

# `make bench ARGS=--help` lists the cells and the options.
bench: $(ENVS)/bench/installed
	$(ENVS)/bench/bin/python -m benchmarks $(ARGS)

clean:
	rm -rf .venvs demo-output

$(ENVS)/%/installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --no-compile --disable-pip-version-check --editable ".[$*]"
	touch $@
