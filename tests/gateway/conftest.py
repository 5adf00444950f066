import pytest

from tests.support.gateway import LocalGateway


@pytest.fixture(scope="session")
def _gateway(_served):
    with LocalGateway(_served, "--max-request-bytes", 4 << 20) as gateway:
        yield gateway


@pytest.fixture
def gateway(_gateway, served):
    """A shared gateway before `served`."""
    yield _gateway
    assert "ERROR" not in _gateway.log.read_text()
