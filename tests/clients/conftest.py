"""Others' clients, unchanged, against a real gateway and worker. `make test-clients` runs these."""

import os

import pytest

from tests.support.gateway import start_gateway
from tests.support.models import MINILM, source
from tests.support.site import Site, code_blocks

RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
# Or it would report on its use to its makers.
os.environ["HAYSTACK_TELEMETRY_ENABLED"] = "False"


@pytest.fixture(scope="session")
def real(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("real"), source(MINILM)) as site:
        others = (f"--model={source(name)}" for name in (RERANKER, "openai/whisper-tiny"))
        site.start_worker("--backend", "cpu", *others)
        (keys := site.folder / "keys").write_text("tests KEY\n")
        site.gateway = start_gateway(site, "--api-keys", keys)
        yield site


@pytest.fixture
def from_the_manual(real):
    """Runs the manual's example for a package, and gives its variables."""

    def run(package):
        (block,) = (x for x in code_blocks("docs/gateway.md", "python") if f"from {package}" in x)
        exec(block.replace("http://localhost:8080", real.gateway.url), variables := {})
        return variables

    return run
