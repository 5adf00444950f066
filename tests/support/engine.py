"""Drives an executor by hand, through the front end's own client."""

from types import SimpleNamespace

from encoderq_worker.broker.streams import Origin
from encoderq_worker.frontend.engine_client import EngineClient, progress_of
from encoderq_worker.frontend.request import Request


class Driver:
    """A subclass is the back end too. It sets `now`, the time on the executor's clock."""

    def drive(self, executor, info):
        self.executor = executor
        engines = SimpleNamespace(
            submit=lambda _model, requests: executor.submit(requests),
            terminate=lambda _model, keys, reason: executor.terminate(keys, reason),
        )
        self.client = EngineClient(engines, "model", info)
        self.requests, self.delivered = {}, []

    def new_request(self, lane, allotted):
        request = Request(Origin("", ""), "model", lane, 0, 0, deadline=self.now + allotted)
        request.key = len(self.requests)
        self.requests[request.key] = request
        return request

    def stage(self, request):
        return progress_of(request, self.executor.progress())[0]

    def step(self, times=1, sleep_s=0):
        for _ in range(times):
            self.client.process_outputs(self.executor.step(sleep_s))
            for ended in self.client.ended.values():
                for each in ended.take():
                    self.delivered += each
