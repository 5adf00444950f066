"""Drives an executor by hand, through the front end's own client."""

from encoderq_worker import WorkerConfig
from encoderq_worker.broker.streams import Origin
from encoderq_worker.engine.micro_batch import LaneActivity
from encoderq_worker.frontend.engine_client import EngineClient
from encoderq_worker.frontend.request import Request


class Driver:
    """A subclass is the back end too. It sets `now`, the time on the executor's clock."""

    def drive(self, backend, executor):
        self.client = EngineClient(backend, WorkerConfig(), LaneActivity())
        self.client.executor = self.executor = executor
        self.requests, self.delivered = {}, []

    def new_request(self, lane, allotted):
        request = Request(Origin("", ""), "model", lane, 0, 0, deadline=self.now + allotted)
        self.requests[request.key] = request
        return request

    def stage(self, request):
        return self.client.progress(request)[0]

    def step(self, times=1, sleep_s=0):
        for _ in range(times):
            self.client.process_outputs(self.executor.step(sleep_s))
            for ended in self.client.ended.values():
                while not ended.empty():
                    self.delivered += ended.get()
