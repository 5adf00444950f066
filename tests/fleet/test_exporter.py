"""`encoderq status --metrics-port` tells of the queues while no worker is up."""

import pytest
from prometheus_client.parser import text_string_to_metric_families

from encoderq import keys
from encoderq.metrics import queue_metrics
from encoderq.queues import Depth, Queue
from encoderq_ops.processes import Child, free_port
from tests.support.celery_side import message, push
from tests.support.site import WORKER_PROGRAM, environment, eventually, http_get


def figures(port):
    families = text_string_to_metric_families(http_get(port, "/metrics")[1])
    return {(x.name, *x.labels.values()): x.value for each in families for x in each.samples}


def test_backlog_and_age_are_served_with_no_worker(site):
    site.send_many(2, "bulk", "ads", texts=["a"])
    site.send(texts=["a"])
    push(site, message())
    site.redis.zadd(f"{keys.envelopes('tiny', 'live')}:due", {"due": 1, "later": 1e15})
    site.let_pass(50)
    port = free_port()
    command = [*WORKER_PROGRAM, "status", "--redis", site.url, "--metrics-model", "unused"]
    variables = environment(ENCODERQ_STATUS_METRICS_PORT=str(port), ENCODERQ_METRICS_PORT="1")
    with Child(command, site.folder / "status.log", variables) as exporter:
        found = eventually(lambda: figures(port))
        assert [found["encoderq_backlog", name] for name in ("tiny", "unused")] == [5, 0]
        assert found["encoderq_tenant_backlog", "tiny", "ads"] == 2
        assert found["encoderq_queue_age_seconds", "bulk", "tiny"] > 0.04
        assert found["encoderq_workers", "tiny"] == 0
        site.server.stop()
        assert [http_get(port, path)[0] for path in ("/metrics", "/live")] == [503, 200]
        assert exporter.stop() == 0


def test_the_largest_backlogs_get_the_labels():
    depths = {Queue("m", "bulk", f"t{number}"): Depth(number, 0, 0, 0) for number in range(300)}
    by_tenant = {x.labels["tenant"]: x.value for x in [*queue_metrics(depths)][-1].samples}
    assert len(by_tenant) == 101
    assert (by_tenant["t299"], by_tenant["(other)"]) == pytest.approx((299, sum(range(200))))
