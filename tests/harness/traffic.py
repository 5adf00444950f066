"""Seeded requests of every kind, each noted with what may become of it."""

import json
import string

import msgpack
from celery import chain, chord

from tests.harness.ledger import REPLIES, RESULTS, Sent
from tests.support.celery_side import Theirs, message

_WORKFLOW_SHARE = 0.01
_JOB_SHARE = 0.02
_TENANTS = [None, None, "search", "ads", "crawl"]


class Traffic:
    def __init__(self, site, chance, cancel_share):
        self._site = site
        self._chance = chance
        self._cancel_share = cancel_share
        self._theirs = site.enter_context(Theirs(site))
        # The ledger reads the results, so Celery need not subscribe to them.
        backend = self._theirs.app.backend
        backend.on_task_call = lambda *_: None
        backend.add_pending_result = lambda result, **_: result
        self.sent = []
        self.workflows = 0

    def burst(self, size):
        """It ends with many requests at once, so that a fault right after it finds them held."""
        chance, end = self._chance, len(self.sent) + size
        for _ in range(round(size * _WORKFLOW_SHARE)):
            self._workflow()
        writes = self._site.redis.pipeline()
        job, in_job = f"job-{end}", []
        while len(self.sent) < end:
            is_in_job = chance.random() < _JOB_SHARE
            self._single(writes, job if is_in_job else None)
            in_job += self.sent[-1:] if is_in_job else []
            if chance.random() < self._cancel_share:
                self._cancel(writes, chance.choice(self.sent[-2 * size :]))
        writes.xadd("encoderq:cancels", {"job": job})
        for request in in_job:
            request.may.add("cancelled")
        writes.execute()

    def _note(self, prefix, after=()):
        chance, request_id = self._chance, f"r{len(self.sent)}"
        words = ("".join(chance.choices(string.ascii_lowercase, k=7)) for _ in range(8))
        texts = [f"{next(words)} {next(words)}" for _ in range(chance.choice([1, 1, 1, 4]))]
        self.sent.append(Sent(prefix + request_id.encode(), texts, {"ok"}, list(after)))
        return request_id, self.sent[-1]

    def _single(self, writes, job):
        chance, is_plain = self._chance, self._chance.random() < 0.5
        request_id, request = self._note(REPLIES if is_plain else RESULTS)
        fields, luck = {"texts": request.texts, "job": job}, chance.random()
        if luck < 0.05:
            fields["allotted_ms"] = chance.choice([1, 10, 100, 1000])
            request.may.add("timed_out")
        elif luck < 0.06:
            fields["dimensions"] = -1
            request.may = {"error"}
        elif luck < 0.07:
            # A cancel that comes first must always win.
            request.may = set()
            self._cancel(writes, request)
        is_live, tenant = chance.random() < 0.5, chance.choice(_TENANTS)
        if is_plain:
            packed = msgpack.packb({"id": request_id, "task": "embed", **fields})
            self._site.add(writes, packed, "live" if is_live else "bulk", tenant)
        else:
            queue = self._theirs.queue + ("" if is_live else "\x06\x169")
            writes.lpush(queue, json.dumps(message(request_id, {**fields, "tenant": tenant})))

    def _workflow(self):
        def step(after=()):
            request_id, request = self._note(RESULTS, after)
            signature = self._theirs.embed(request.texts, tenant=self._chance.choice(_TENANTS))
            return signature.set(task_id=request_id, immutable=True)

        self.workflows += 1
        if self._chance.random() < 0.5:
            chain(step(), step(self.sent[-1:]), step(self.sent[-1:])).delay()
        else:
            chord([step(), step(), step()], step(self.sent[-3:])).delay()

    def _cancel(self, writes, request):
        request_id = request.key.removeprefix(REPLIES).removeprefix(RESULTS)
        writes.xadd("encoderq:cancels", {"id": request_id})
        request.may.add("cancelled")
