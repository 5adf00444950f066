"""Metrics, health checks, traces and `encoderq status`."""

import json
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.parser import text_string_to_metric_families

from encoderq_ops.processes import free_port
from tests.support.celery_side import message, push
from tests.support.site import ROOT, encoderq, environment, eventually, http_get, log_of


def scrape(port):
    families = text_string_to_metric_families(http_get(port, "/metrics")[1])
    samples = [sample for family in families for sample in family.samples]

    def total(name, **labels):
        found = [s for s in samples if s.name == name and labels.items() <= s.labels.items()]
        assert found, (name, labels)
        return sum(sample.value for sample in found)

    return total


@pytest.mark.parametrize("frontends", [3, 0])
@pytest.mark.slow_variants
def test_metrics(site, frontends):
    port = free_port()
    flags = "--metrics-port", port, "--max-batch-size", 1, "--frontends", frontends
    site.start_worker(*flags, faulty=True)
    site.ask(texts=["a", "bc"])
    site.ask(texts=1)
    site.send(texts="hold", lane="bulk")
    site.wait_until_launched("hold")
    for _ in range(20):
        site.send(texts="a", lane="bulk")
    site.let_pass(500)

    total = scrape(port)
    assert total("encoderq_requests_total", status="ok", task="embed", lane="live") == 1
    assert total("encoderq_requests_total", status="error", code="invalid_request") == 1
    assert total("encoderq_batch_tokens_total") == 7
    assert total("encoderq_batches_total") == total("encoderq_batch_texts_total") == 2
    assert total("encoderq_queue_depth", lane="bulk") == 21
    held = total("encoderq_queue_depth", state="held")
    assert 0 < held == total("encoderq_held_requests") < 21
    assert total("encoderq_queue_age_seconds", lane="bulk") >= 0.5
    assert total("encoderq_request_seconds_count") == 1
    whole_s = total("encoderq_request_seconds_sum")
    assert 0 < total("encoderq_stage_seconds_total", stage="compute") < whole_s < 60

    dashboard = (ROOT / "ops/monitoring/grafana/dashboards/encoderq.json").read_text()
    for panel in json.loads(dashboard)["panels"]:
        for name in re.findall(r"encoderq_\w+", panel["targets"][0]["expr"]):
            total(name)
    site.release()


@pytest.mark.slow
def test_a_port_in_use_is_refused(site):
    run = encoderq(
        "worker",
        "--redis",
        site.url,
        "--model",
        site.model_folder,
        "--metrics-port",
        site.server.port,
    )
    assert run.returncode == 1
    assert "--metrics-port" in run.stderr


@pytest.mark.slow
def test_a_worker_without_redis_is_alive_but_not_ready(site):
    port = free_port()
    site.start_worker("--metrics-port", port)
    eventually(lambda: http_get(port, "/ready") == (200, "ok\n"))
    site.server.stop()
    eventually(lambda: http_get(port, "/ready") == (503, "Redis does not answer\n"))
    assert http_get(port, "/live")[0] == 200
    assert scrape(port)("encoderq_batches_total") == 0
    site.server.start()
    eventually(lambda: http_get(port, "/ready")[0] == 200)


@pytest.mark.slow
def test_a_hung_engine_is_not_alive_and_then_exits(site):
    port = free_port()
    worker = site.start_worker("--metrics-port", port, "--engine-timeout-s", 8, faulty=True)
    assert http_get(port, "/live")[0] == 200
    name = site.send(texts="hold")
    eventually(lambda: http_get(port, "/live") == (503, "the engine of tiny has hung\n"))
    assert worker.process.wait(60) == 70
    site.start_worker("--lease-s", 1)
    assert site.only_reply(name)["status"] == "ok"


@pytest.fixture
def collector():
    """An OTLP endpoint, with the spans that it has got."""
    spans = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
                spans.extend(span for scope in resource.scope_spans for span in scope.spans)
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", spans
        server.shutdown()


def test_spans_stand_under_the_requests_traceparent(site, collector):
    endpoint, spans = collector
    worker = site.start_worker(
        OTEL_EXPORTER_OTLP_ENDPOINT=endpoint, OTEL_TRACES_SAMPLER="always_on"
    )
    site.ask(texts="untraced")
    site.ask(texts="swordfish", traceparent=f"00-{'1' * 32}-{'a' * 16}-01")
    for flags in ("00", "02"):
        site.ask(texts="unsampled", traceparent=f"00-{'3' * 32}-{'c' * 16}-{flags}")
    traced = {"traceparent": f"00-{'2' * 32}-{'b' * 16}-03"}
    push(site, message(kwargs={"texts": "swordfish", "overflow": 1}, headers=traced))
    site.wait_until_drained()
    assert worker.stop() == 0

    tops = {span.parent_span_id.hex(): span for span in spans if span.name == "encoderq.embed"}
    assert {parent: span.trace_id.hex() for parent, span in tops.items()} == {
        "a" * 16: "1" * 32,
        "b" * 16: "2" * 32,
    }
    good, bad = tops["a" * 16], tops["b" * 16]
    assert (good.status.code, bad.status.code) == (0, 2)
    stages = [span for span in spans if span.parent_span_id == good.span_id]
    assert [span.name for span in stages] == ["queue", "prepare", "wait", "compute", "commit"]
    assert all(span.start_time_unix_nano <= span.end_time_unix_nano for span in stages)
    assert "swordfish" not in repr(spans)


def test_status(site):
    def status():
        return json.loads(encoderq("status", "--json", "--redis", site.url).stdout)

    assert "No worker is alive" in encoderq("status", "--redis", site.url).stdout
    site.send(texts="a", lane="bulk")
    push(site, message(kwargs={"texts": "a"}), b"junk")
    before = status()["models"]["tiny"]
    assert [queue["waiting"] for queue in before["queues"].values()] == [2, 1]
    assert before["workers"] == []

    worker = site.start_worker()
    eventually(lambda: status()["workers"][worker.name]["models"]["tiny"]["outcomes"]["ok"] == 2)
    assert status()["models"]["tiny"]["dimensions"] == 64

    command = [sys.executable, "-m", "encoderq_ops", "status", "--watch", "--redis", site.url]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment()) as watch:
        lines = iter(watch.stdout.readline, "")
        try:
            assert any("1 entries are in the dead-letter stream" in line for line in lines)
            assert any("TEXTS/S" in line for line in lines)
            assert next(lines).startswith(worker.name)
        finally:
            watch.kill()


def test_a_port_that_kubernetes_injects_is_ignored_with_a_log_line(site):
    worker = site.start_worker(ENCODERQ_METRICS_PORT="tcp://127.0.0.1:80")
    (line,) = (line for line in log_of(worker) if "Kubernetes" in line["event"])
    assert line["variable"] == "ENCODERQ_METRICS_PORT"
