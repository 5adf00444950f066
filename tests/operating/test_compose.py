"""The compose file is valid, and its commands work when they run as plain processes."""

import base64
import json
import re
import subprocess
import sys
from contextlib import ExitStack

import pytest

from encoderq import Client
from encoderq_ops.processes import Child, PrivateRedis, free_port
from tests.support.site import ROOT, environment, eventually, http_get


def compose_config(**variables):
    command = ["docker-compose", "--profile", "*", "config", "--format", "json"]
    return subprocess.run(
        command, cwd=ROOT, env=environment(**variables), capture_output=True, text=True, check=False
    )


@pytest.fixture(scope="module")
def services(tiny):
    run = compose_config(FLOWER_PASSWORD="open sesame", ENCODERQ_MODEL=str(tiny))
    assert run.returncode == 0, run.stderr
    return json.loads(run.stdout)["services"]


def test_flower_does_not_start_without_a_password():
    assert "choose a password" in compose_config(FLOWER_PASSWORD="").stderr


def test_ports_bind_to_loopback_and_no_image_of_ours_runs_as_root(services):
    ports = [port for service in services.values() for port in service.get("ports", [])]
    assert {port["host_ip"] for port in ports} == {"127.0.0.1"}
    stages = re.split(r"(?m)^FROM \S+ AS ", (ROOT / "ops/docker/Dockerfile").read_text())
    users = {stage.split()[0]: re.findall(r"(?m)^USER (\S+)", stage) for stage in stages}
    built = [service["build"]["target"] for service in services.values() if "build" in service]
    assert [users[target] for target in built] == [["1000"]] * 4
    (device,) = services["worker"]["deploy"]["resources"]["reservations"]["devices"]
    assert device["capabilities"] == ["gpu"]


def test_the_same_commands_as_processes(services, tmp_path):
    metrics, flower, gateway = free_port(), free_port(), free_port()
    with ExitStack() as stack:
        redis = stack.enter_context(PrivateRedis(tmp_path, *services["redis"]["command"][1:]))
        addresses = {
            "ENCODERQ_REDIS": redis.url,
            "ENCODERQ_METRICS_HOST": "127.0.0.1",
            "ENCODERQ_METRICS_PORT": str(metrics),
            "ENCODERQ_HTTP_HOST": "127.0.0.1",
            "ENCODERQ_HTTP_PORT": str(gateway),
            "FLOWER_ADDRESS": "127.0.0.1",
            "FLOWER_PORT": str(flower),
        }
        for name in ("worker-cpu", "gateway", "flower"):
            variables = {k: v for k, v in services[name]["environment"].items() if v} | addresses
            log = tmp_path / f"{name}.log"
            stack.enter_context(Child(services[name]["command"], log, environment(**variables)))

        check = services["worker-cpu"]["healthcheck"]["test"][-1].replace("9400", str(metrics))
        eventually(lambda: http_get(metrics, "/ready")[0] == 200)
        subprocess.run([sys.executable, "-c", check], check=True)
        assert stack.enter_context(Client(redis.url)).embed("a", timeout=60).tokens == [3]
        assert "Redis can lose" not in (tmp_path / "worker-cpu.log").read_text()

        eventually(lambda: '"id":"tiny"' in http_get(gateway, "/v1/models")[1])

        eventually(lambda: http_get(flower, "/api/workers")[0] == 401)
        secret = f"Basic {base64.b64encode(b'admin:open sesame').decode()}"
        eventually(
            lambda: (
                "encoderq.tiny"
                in http_get(flower, "/api/workers?refresh=1", Authorization=secret)[1]
            )
        )
