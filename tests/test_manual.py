"""Runs the manual's Python and curl commands against a real worker."""

import re
import subprocess
import sys

import pytest

from tests.support.gateway import LocalGateway
from tests.support.site import code_blocks, environment


@pytest.mark.parametrize("minilm", ["cpu"], indirect=True)
@pytest.mark.parametrize(
    "page", ["README.md", "docs/python.md", "docs/protocol.md", "docs/celery.md"]
)
def test_its_examples_run(minilm, tmp_path, page):
    blocks = code_blocks(page, "python")
    code = re.sub(r"redis://[\w.:/]+", minilm.url, "\n".join(blocks))
    before, variables = minilm.requests_ever(), environment(ENCODERQ_REDIS=minilm.url)
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=variables, check=True)
    assert minilm.requests_ever() > before


@pytest.mark.parametrize("minilm", ["cpu"], indirect=True)
def test_its_curl_commands_run(minilm):
    blocks = code_blocks("README.md", "sh") + code_blocks("docs/gateway.md", "sh")
    lines = [line for block in blocks for line in block.splitlines() if "curl " in line]
    with LocalGateway(minilm) as gateway:
        script = "\n".join(lines).replace("localhost:8080", gateway.url)
        command = ["sh", "-ec", script.replace("curl ", "curl --fail ")]
        printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert (printed.count('"embedding":['), printed.count('"vectors":[[')) == (2, 2)
