"""Requests made from the OpenAPI document, valid and not, get documented answers and no 5xx."""

import os
import subprocess
import sys
from pathlib import Path

from tests.support.gateway import start_gateway


def test_no_request_gets_a_server_error(real, tmp_path):
    gateway = start_gateway(real)
    checks = "no_unasked_server_error,response_schema_conformance"
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{gateway.url}/openapi.json"]
    options = ["--checks", checks, "--seed", "1", "--max-examples", "30", "--request-timeout", "90"]
    hooks = {"SCHEMATHESIS_HOOKS": str(Path(__file__).with_name("schemathesis_checks.py"))}
    # Most requests should have the time to reach a worker.
    (tmp_path / "schemathesis.toml").write_text(
        '[parameters]\n"X-Encoderq-Allotted-Ms" = "60000"\n"body.allotted_ms" = 60000\n'
    )
    subprocess.run([*command, *options], cwd=tmp_path, env=os.environ | hooks, check=True)
    assert "ERROR" not in gateway.log.read_text()
