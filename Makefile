PYTHON ?= python3
BIN := .venv/bin
OLDEST := .venv/oldest

export DO_NOT_TRACK := 1
export PREFECT_SERVER_ANALYTICS_ENABLED := false

.PHONY: demo test test-opposite test-oldest lint conformance chaos bench

demo: .venv/.package
	@$(BIN)/cargo-prefect demo

# Many tests wait, so there are more workers than a small machine has cores.
test: .venv/.dev
	$(BIN)/pytest -n 10 --dist loadgroup --no-loadscope-reorder $(ARGS)

# The same tests, with the emulator giving the other answer to everything that is unknown about Cargo.
test-opposite: .venv/.dev
	CARGO_EMULATOR_QUIRKS=opposite $(MAKE) test

# The core tests, on the oldest Prefect and other dependencies that pyproject.toml allows. ARGS=tests runs all.
CORE_TESTS := tests/tasks/test_changed_prefect.py tests/tasks/test_flows.py tests/tasks/test_retries.py \
	tests/agents/test_spec.py tests/api tests/batch/test_answers.py tests/chat tests/cli tests/records
test-oldest: $(OLDEST)/.dev
	$(OLDEST)/bin/pytest -n 6 --dist loadgroup --no-loadscope-reorder $(or $(ARGS),$(CORE_TESTS))

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

conformance: .venv/.dev
	conformance/run $(RECORDING)

chaos: .venv/.dev
	CARGO_PREFECT_CHAOS=long $(BIN)/pytest -n 6 -rP --timeout 3600 tests/batch/test_chaos.py tests/pipelines/test_enrichment.py

bench: .venv/.dev
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 15) else "Python 3.15 or newer is needed: make PYTHON=python3.15")'
	$(PYTHON) -m venv .venv

.venv/.package: pyproject.toml | $(BIN)/python
	@echo "Installing into .venv, which takes a minute the first time."
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable .
	@touch $@

.venv/.dev: pyproject.toml | $(BIN)/python
	@echo "Installing into .venv, which takes a minute the first time."
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[dev]'
	@touch $@ .venv/.package

$(OLDEST)/.dev: pyproject.toml .ci/oldest.py | .venv/.dev
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(OLDEST)
	$(BIN)/python .ci/oldest.py > $(OLDEST)/floors.txt
	$(BIN)/uv pip install --quiet --python $(OLDEST) --constraints $(OLDEST)/floors.txt --editable '.[dev]'
	@touch $@
