import signal
from importlib import import_module

import pytest
from hypothesis import HealthCheck, settings

from tests.support.models import HAS_WORKER, MINILM, source, write_tiny_model
from tests.support.site import Site

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile("thorough", settings.get_profile("seeded"), max_examples=1500)
settings.load_profile("seeded")
# A job in a shell's background ignores Ctrl-C, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
# They need other packages: see `make test-clients`.
collect_ignore = ["clients"] * HAS_WORKER


def pytest_addoption(parser):
    help_text = "compare the large models with their recorded references too (4 GB of downloads)"
    parser.addoption("--large-models", action="store_true", help=help_text)


def _has_gpu():
    return HAS_WORKER and import_module("encoderq_worker.backends.devices").visible_gpus()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    seen = set()
    for item in items:
        if item.get_closest_marker("slow_variants"):
            if item.function in seen:
                item.add_marker(pytest.mark.slow)
            seen.add(item.function)
    if not _has_gpu():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="there is no NVIDIA GPU"))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("models") / "tiny")


@pytest.fixture
def site(tmp_path, tiny):
    """A Redis of the test's own, with no worker yet."""
    with Site(tmp_path, tiny) as site:
        yield site


@pytest.fixture(scope="session")
def _served(tmp_path_factory, tiny):
    with Site(tmp_path_factory.mktemp("served"), tiny) as site:
        site.start_worker("--max-num-tokens", 64, "--lease-s", 60, "--frontends", 2, faulty=True)
        yield site


@pytest.fixture
def served(_served):
    """A shared worker for the tiny model, with batches of 64 tokens two front ends and faults."""
    _served.redis.delete("test:launched", "test:release", "test:hiccup", "encoderq:dead")
    yield _served
    assert _served.workers[0].process.poll() is None


@pytest.fixture(scope="session", params=["cpu", pytest.param("tensorrt", marks=pytest.mark.gpu)])
def minilm(request, tmp_path_factory):
    """A shared worker for all-MiniLM-L6-v2, on each back end."""
    with Site(tmp_path_factory.mktemp("minilm"), source(MINILM)) as site:
        site.start_worker("--backend", request.param)
        site.min_cosine = {"cpu": 0.99999, "tensorrt": 0.9999}[request.param]
        yield site
