"""Every way to reach Redis works for every part, and shows its password nowhere."""

import asyncio
import subprocess
from urllib.parse import quote

import pytest

from encoderq import AsyncClient, Client
from encoderq.celery import make_app
from encoderq.connection import connect
from encoderq_ops.processes import LocalWorker, PrivateRedis, free_port
from tests.support.celery_side import message, push, state
from tests.support.site import PATIENCE_S, WORKER_PROGRAM, encoderq, environment

PASSWORD = "s3cr3t/@:#?word"
ENCODED = quote(PASSWORD, safe="")


def with_password(folder):
    return ["--requirepass", PASSWORD], f"redis://:{ENCODED}@127.0.0.1:{{port}}/2"


def with_acl_user(folder):
    rules = ["on", f">{PASSWORD}", "~*", "&*", "+@all", "-@dangerous", "+info"]
    options = ["--requirepass", "another", "--user", "worker", *rules]
    return options, f"redis://worker:{ENCODED}@127.0.0.1:{{port}}/0"


def with_socket(folder):
    options = ["--requirepass", PASSWORD, "--unixsocket", str(folder / "s")]
    return options, f"unix://{folder}/s?db=3&password={ENCODED}"


def with_tls(folder):
    key, certificate, port = folder / "key.pem", folder / "certificate.pem", free_port()
    make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test"
    make += " -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*make.split(), "-keyout", key, "-out", certificate], check=True)
    options = ["--requirepass", PASSWORD, "--tls-port", str(port), "--tls-auth-clients", "no"]
    options += ["--tls-key-file", str(key), "--tls-cert-file", str(certificate)]
    return options, f"rediss://:{ENCODED}@127.0.0.1:{port}/0?ssl_ca_certs={certificate}"


def with_options_for_others(folder):
    options, url = with_tls(folder)
    url += "&protocol=3&decode_responses=True&ssl_cert_reqs=CERT_REQUIRED&socket_timeout=0.1"
    return options, url + "&health_check_interval=1&max_connections=1"


@pytest.mark.parametrize(
    "way", [with_password, with_acl_user, with_socket, with_tls, with_options_for_others]
)
@pytest.mark.slow_variants
def test_both_protocols_and_control(tmp_path_factory, tiny, way):
    folder = tmp_path_factory.mktemp("url")
    options, url = way(folder)
    with PrivateRedis(folder, *options) as server:
        url = url.format(port=server.port)
        worker = LocalWorker(
            url,
            folder / "worker.log",
            "--model",
            str(tiny),
            "--log-level",
            "debug",
            program=WORKER_PROGRAM,
            environment=environment(),
        )
        with worker, Client(url) as client, make_app(url) as app:
            assert client.embed("a", job="j", timeout=PATIENCE_S).tokens == [3]
            client.cancel_job("j")
            step = app.signature("encoderq.embed", ["a"], queue="encoderq.tiny", immutable=True)
            assert (step | step.clone()).delay().get(PATIENCE_S)["tokens"] == [3]
            app.backend.result_consumer.stop()
            app.backend.remove_pending_result = lambda result: result

            assert asyncio.run(AsyncClient(url).embed("a", timeout=PATIENCE_S)).tokens == [3]
            inspect = app.control.inspect(timeout=PATIENCE_S, limit=1)
            shown = [inspect.conf(), inspect.stats(), inspect.report()]
            assert all(worker.name in each for each in shown)
            shown.append(encoderq("status", "--redis", url).stdout)
            assert worker.name in shown[-1]
            # The outage makes every library say what it was connected to.
            server.stop()
            server.start()
            server.wait_until_ready()
            assert client.embed("a", timeout=PATIENCE_S).tokens == [3]
        shown.append(worker.log.read_text())
        wrong = encoderq(
            "worker",
            "--model",
            tiny,
            "--redis",
            url.replace("word@", "x@").replace("3Fword", "3Fx"),
        )
        assert wrong.returncode == 1
    assert "s3cr3t" not in repr([*shown, wrong.stderr])


@pytest.mark.slow
def test_an_acl_user_is_told_what_it_lacks_and_a_refused_step_blocks_no_other(site):
    keys = ["~encoderq*", "~celery*", "~_kombu*", "~unacked*", "~*.pidbox*"]
    site.redis.execute_command("ACL", "SETUSER", "u", "on", ">pw", "+@all", "resetchannels", *keys)
    url = site.url.replace("//", "//u:pw@")
    assert "&*" in encoderq("worker", "--model", site.model_folder, "--redis", url).stderr

    site.redis.execute_command("ACL", "SETUSER", "u", "&*")
    site.start_worker("--redis", url)
    for queue in ("forbidden", "celery"):
        step = {
            "task": "theirs.echo",
            "args": [],
            "kwargs": {},
            "options": {"task_id": queue, "queue": queue},
        }
        push(site, message(kwargs={"texts": "a"}, workflow={"chain": [step]}))
    site.wait_until_drained()
    assert "KeyRefused" in state(site, "forbidden")["result"]["exc_message"][0]
    assert site.redis.llen("celery") == 1


@pytest.mark.parametrize("ending", ["O", "0?foo=1"])
def test_a_mistyped_url_is_refused(site, ending):
    finished = encoderq("status", "--redis", site.url.removesuffix("0") + ending)
    assert (finished.returncode, "must look like" in finished.stderr) == (2, True)


def test_tls_with_no_password_connects_every_time(tmp_path):
    options, url = with_tls(tmp_path)
    with PrivateRedis(tmp_path, *options[2:]):
        for _ in range(60):
            with connect(url.replace(f":{ENCODED}@", "")) as connection:
                assert connection.ping()
