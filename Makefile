# `make demo` and `make test` set up all that they need, in .venv. They need Python 3.11 or later.

PYTHON ?= python3
VENV := .venv
export PATH := $(CURDIR)/$(VENV)/bin:$(PATH):$(CURDIR)/$(VENV)/programs/bin
# The tests start hundreds of processes, and each would compile the source again.
unexport PYTHONDONTWRITEBYTECODE
# The demo uses the GPU if there is one.
DEMO_EXTRA := $(shell nvidia-smi -L >/dev/null 2>&1 && echo gpu || echo worker)
INSTALL := sh scripts/install-programs.sh $(CURDIR)/$(VENV)/programs

.PHONY: demo test test-all programs test-valkey test-extras lint lock

demo: $(VENV)/.$(DEMO_EXTRA)-installed
	@$(INSTALL) redis
	$(VENV)/bin/encoderq demo

# More processes than two cores can use, since most tests wait for a worker or a timer.
PYTEST := $(VENV)/bin/pytest --numprocesses 4

test: programs
	$(PYTEST) -m "not slow and not extras" $(ARGS)

test-all: programs
	$(MAKE) test-valkey test-extras ARGS=
	$(PYTEST) --hypothesis-profile thorough $(ARGS)

programs: $(VENV)/.dev-installed
	@$(INSTALL) redis node go chromium docker-compose

# By default a short part of the queue's tests. For all: make test-valkey ARGS="tests/faults ..."
VALKEY_TESTS := tests/end_to_end/test_native_protocol.py tests/celery_protocol/test_workflows.py \
	tests/faults/test_redis_faults.py tests/faults/test_failover.py::test_everything_follows_the_primary \
	tests/faults/test_full_redis.py::test_a_worker_that_starts_on_a_full_redis_drains_it
test-valkey: export PATH := $(CURDIR)/$(VENV)/valkey/bin:$(PATH)
test-valkey: $(VENV)/.dev-installed
	@sh scripts/install-programs.sh $(CURDIR)/$(VENV)/valkey valkey
	redis-server --version && test "$$(command -v redis-server)" -ef "$$(command -v valkey-server)"
	$(PYTEST) $(or $(ARGS),$(VALKEY_TESTS))

test-extras: $(VENV)/.dev-installed
	@$(INSTALL) redis
	$(VENV)/bin/pytest -m extras tests/test_extras.py $(ARGS)

lint: $(VENV)/.dev-installed
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

# Needs uv. Run it after any change to the dependencies in pyproject.toml.
lock:
	uv pip compile --quiet --universal --python-version 3.11 --all-extras --no-annotate \
		--custom-compile-command "make lock" --output-file requirements.lock pyproject.toml

$(VENV)/bin/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.%-installed: pyproject.toml requirements.lock | $(VENV)/bin/python
	$(VENV)/bin/python -m pip install --quiet --constraint requirements.lock --editable '.[$*]'
	touch $@
