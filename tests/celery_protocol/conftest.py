import pytest

from tests.support.celery_side import Theirs, TheirWorker
from tests.support.site import Site


@pytest.fixture(scope="package")
def _shared(tmp_path_factory, tiny):
    with Site(tmp_path_factory.mktemp("shared"), tiny) as site:
        site.start_worker("--max-num-tokens", 64, "--lease-s", 60, faulty=True)
        site.their_worker = site.enter_context(TheirWorker(site))
        site.theirs = site.enter_context(Theirs(site))
        yield site


@pytest.fixture
def shared(_shared):
    """Our worker and a stock worker of another app, on one Redis database."""
    _shared.redis.delete("test:launched", "test:release", "test:notes", "encoderq:dead")
    yield _shared
    assert _shared.workers[0].process.poll() is None
    assert _shared.their_worker.process.poll() is None


@pytest.fixture
def theirs(shared):
    return shared.theirs
