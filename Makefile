PYTHON ?= python3
WORKERS ?= 2
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable
COMPILED := build/compiled
WITH_COMPILED := PYTHONPATH=$(CURDIR)/$(COMPILED)
# The suites that reach the compiled modules.
COMPILED_TESTS := $(addprefix tests/,amqp cli client engine integration nova planning service test_cases.py test_soak.py)

.PHONY: demo test lint start stop up down schemas pins soak bench wheel test-compiled test-cluster test-nova dev system-packages

demo: .venv/has-steelyard
	@$(BIN)/steelyard demo

test: dev
	$(BIN)/pytest $(ARGS)

lint: dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

start: dev
	@$(BIN)/python -m tests.support.trial_stack start --workers $(WORKERS) $(ARGS)

# No prerequisite: stopping must not wait for an install.
stop:
	@if [ -d .stack ]; then $(BIN)/python -m tests.support.trial_stack stop; else echo 'No stack is running.'; fi

up: .env
	docker compose up --build --wait --scale worker=$(WORKERS)
	@echo 'To use the stack:  . ./.env && export STEELYARD_AMQP_URL && $(BIN)/steelyard hosts'

# The fleet stays in its volumes. To erase it too: make down ARGS=--volumes
down: .env
	docker compose down $(ARGS)

schemas: .venv/has-steelyard
	$(BIN)/python -m schemas.generate

pins: $(BIN)/pip
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip compile pyproject.toml --quiet --all-extras --universal --python-version 3.15 \
		--no-header --no-annotate --output-file constraints.txt $(ARGS)

soak: dev
	$(BIN)/python -m tests.soak $(ARGS)

bench: wheel
	$(WITH_COMPILED) $(BIN)/python -m tests.benchmarks $(ARGS)

# Leaves the wheel in dist/, and installs it in $(COMPILED) for the tests and the benchmarks.
wheel: $(COMPILED)/has-wheel

test-compiled: wheel
	$(WITH_COMPILED) $(BIN)/steelyard --version | grep '(compiled)'
	$(WITH_COMPILED) $(BIN)/pytest $(or $(ARGS),$(COMPILED_TESTS))

# Slow: a three-node RabbitMQ cluster, and a partition of Redis under Sentinel.
test-cluster: dev
	$(BIN)/pytest tests/cluster $(ARGS)

test-nova: dev
	ops/install-packages nova
	tests/nova_integration/run-tests $(ARGS)

dev: .venv/has-dev-tools

system-packages:
	@ops/install-packages test

.env: | .venv/has-steelyard
	$(BIN)/python -m ops.logins compose

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 15) or sys.exit("Steelyard needs Python 3.15 or later: make PYTHON=python3.15")'
	@PYTHON=$(PYTHON) ops/install-packages python
	$(PYTHON) -m venv .venv

.venv/has-steelyard: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) .
	@touch $@

.venv/has-dev-tools: pyproject.toml constraints.txt | $(BIN)/pip system-packages
	$(INSTALL) '.[dev]'
	$(BIN)/python -c 'import steelyard.engine.api, steelyard.util.jit as jit; jit.compile_functions()'
	@touch $@ .venv/has-steelyard

# mypyc writes its modules beside the source, where they would shadow later edits, so it builds a copy.
$(COMPILED)/has-wheel: $(shell find worker -name '*.py' -o -name '*.lua') .venv/has-dev-tools
	rm -rf $(COMPILED) build/source dist/steelyard-*.whl
	mkdir -p build/source && cp -r pyproject.toml worker build/source
	HATCH_BUILD_HOOK_ENABLE_MYPYC=1 $(BIN)/python -m pip wheel --quiet --no-deps \
		--build-constraint constraints.txt --wheel-dir dist ./build/source
	$(BIN)/python -m pip install --quiet --no-deps --target $(COMPILED) dist/steelyard-*.whl
	@touch $@
