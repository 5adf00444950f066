"""Runs the manual's Python against a real worker."""

import re
import subprocess
import sys

import pytest

from tests.support.site import ROOT, environment


@pytest.mark.parametrize("minilm", ["cpu"], indirect=True)
@pytest.mark.parametrize(
    "page", ["README.md", "docs/python.md", "docs/protocol.md", "docs/celery.md"]
)
def test_its_examples_run(minilm, tmp_path, page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    code = re.sub(r"redis://[\w.:/]+", minilm.url, "\n".join(blocks))
    before, variables = minilm.requests_ever(), environment(ENCODERQ_REDIS=minilm.url)
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=variables, check=True)
    assert minilm.requests_ever() > before
