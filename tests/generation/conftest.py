import pytest

from tests.support.generating import write_tiny_t5


@pytest.fixture(scope="session")
def tiny_t5(tmp_path_factory):
    return write_tiny_t5(tmp_path_factory.mktemp("models") / "tiny-t5")


@pytest.fixture(scope="session", params=["cpu", pytest.param("tensorrt", marks=pytest.mark.gpu)])
def backend(request):
    return request.param
