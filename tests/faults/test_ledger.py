import msgpack
import pytest

from encoderq import wire
from tests.harness import failover
from tests.harness.ledger import REPLIES, Sent, audit
from tests.harness.run import Plan, run
from tests.support.models import expected_vectors


@pytest.mark.parametrize("frontends", ["3", "0"])
@pytest.mark.slow_variants
def test_a_short_run_through_kills_and_restarts_is_clean(tmp_path, tiny, frontends):
    plan = Plan(requests=4000, workers=2, kills=3, restarts=2)
    totals = run(plan, tmp_path, tiny, "--lease-s", "3", "--frontends", frontends)
    assert totals["wrong"] == {}
    assert (totals["requests"], sum(totals["kills"].values()), totals["restarts"]) == (4000, 3, 2)
    assert len(totals["kills"]) == (3 if int(frontends) else 1)
    assert totals["statuses"].keys() == {"ok", "cancelled", "timed_out", "error"}


@pytest.mark.slow
def test_a_short_run_through_failovers_and_a_full_redis_loses_nothing_accepted(tmp_path, tiny):
    totals = failover.run(failover.Plan(requests=20_000, kills=1, failovers=2), tmp_path, tiny)
    assert totals["wrong"] == {}
    assert sum(totals["statuses"].values()) == totals["requests"] == 20_000
    assert (totals["kills"], totals["failovers"], totals["full_spells"]) == (1, 2, 1)


@pytest.mark.parametrize(
    ("answers", "wrong"),
    [
        (["its own"], {}),
        ([], {"lost": 1}),
        (["its own", "its own"], {"answered twice": 1}),
        (["another"], {"wrong vector": 1}),
        ([None], {"cancelled without cause": 1}),
    ],
)
def test_the_ledger_sees_what_is_wrong(tiny, answers, wrong):
    def reply(text):
        if text is None:
            return msgpack.packb({"status": "cancelled"})
        result = {"vectors": expected_vectors(tiny, [text])}
        return msgpack.packb({"status": "ok", "result": result}, default=wire.tensor)

    key = REPLIES + b"a"
    sent = [Sent(key, ["its own"], {"ok"})]
    assert audit(sent, {key: list(map(reply, answers))}, tiny)[1] == wrong
