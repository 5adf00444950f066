# `make demo` and `make test` set up all that they need, in .venv. They need Python 3.11 or later.

PYTHON ?= python3
VENV := .venv
export PATH := $(CURDIR)/$(VENV)/bin:$(PATH):$(CURDIR)/$(VENV)/programs/bin
# The tests start hundreds of processes, and each would compile the source again.
unexport PYTHONDONTWRITEBYTECODE
# The demo uses the GPU if there is one.
DEMO_EXTRA := $(shell nvidia-smi -L >/dev/null 2>&1 && echo gpu || echo worker)
INSTALL := sh scripts/install-programs.sh $(CURDIR)/$(VENV)/programs

.PHONY: demo test test-all programs test-valkey test-extras test-floors test-clients test-mteb \
	test-chart lint lock

demo: $(VENV)/.$(DEMO_EXTRA)-installed
	@$(INSTALL) redis
	$(VENV)/bin/encoderq demo

# More processes than two cores can use, since most tests wait for a worker or a timer.
PYTEST := $(VENV)/bin/pytest --numprocesses 4

test: programs
	$(PYTEST) -m "not slow and not extras" $(ARGS)

test-all: programs
	$(MAKE) test-valkey test-extras test-floors test-clients test-mteb test-chart ARGS=
	$(PYTEST) --hypothesis-profile thorough $(ARGS)

programs: $(VENV)/.dev-installed
	@$(INSTALL) redis node go chromium docker-compose minio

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

test-chart: $(VENV)/.dev-installed
	@$(INSTALL) redis helm kube-apiserver
	$(VENV)/bin/pytest -m chart tests/fleet/test_chart.py $(ARGS)

# These run in environments of their own, and start the servers from the main one.
test-floors test-clients test-mteb: export ENCODERQ_TEST_WORKER_PYTHON := $(abspath $(VENV))/bin/python

# Celery 5.3's own worker stores no state when it is told to revoke, and hangs on a group within a chord.
FLOOR_TESTS := tests/producer --ignore tests/producer/test_langchain.py tests/ops/test_embed.py \
	tests/ops/test_run.py \
	tests/operating/test_urls.py $(patsubst %,tests/faults/test_%.py,failover full_redis silence too_large) \
	tests/celery_protocol -k "not (revoked_member and their) and not group_within_a_chord"
test-floors: $(VENV)/.dev-installed $(VENV)/floors/.installed
	@$(INSTALL) redis
	$(VENV)/floors/bin/pytest --numprocesses 4 -m "not slow" $(or $(ARGS),$(FLOOR_TESTS))

test-clients: $(VENV)/.dev-installed $(VENV)/clients/.installed
	@$(INSTALL) redis node
	$(VENV)/clients/bin/pytest tests/clients --ignore tests/clients/test_mteb.py $(ARGS)

# Apart from the other clients, since it installs PyTorch.
test-mteb: $(VENV)/.dev-installed $(VENV)/mteb/.installed
	@$(INSTALL) redis
	$(VENV)/mteb/bin/pytest tests/clients/test_mteb.py $(ARGS)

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

$(VENV)/floors/bin/python: export PATH := $(CURDIR)/$(VENV)/python3.10/bin:$(PATH)
$(VENV)/floors/bin/python:
	@sh scripts/install-programs.sh $(CURDIR)/$(VENV)/python3.10 python3.10
	python3.10 -m venv $(VENV)/floors

$(VENV)/clients/bin/python $(VENV)/mteb/bin/python:
	$(PYTHON) -m venv $(@:/bin/python=)

$(VENV)/%/.installed: tests/requirements/%.txt pyproject.toml | $(VENV)/%/bin/python
	$(VENV)/$*/bin/python -m pip install --quiet --requirement $< --editable .
	touch $@
