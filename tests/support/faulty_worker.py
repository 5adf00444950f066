"""`encoderq`, with a real back end that misbehaves on the words in `FAULTS`.

hold    the batch does not finish before something is pushed to the list `test:release`
fail    the engine raises
hiccup  the engine raises, the first time only
nan     that text's vector is NaN
crash   the process is killed

Every text that is launched goes to the list `test:launched`, as its tokens joined up.
"""

import os
import signal
import sys
from itertools import pairwise

import numpy as np

from encoderq.connection import connect
from encoderq_ops.cli import main
from encoderq_worker import service
from tests.support.models import VOCABULARY

PROGRAM = (sys.executable, "-m", "tests.support.faulty_worker")


class FaultyBackend:
    def __init__(self, real, url):
        self._real = real
        self._redis = connect(url)
        self._texts = {}

    def __getattr__(self, name):
        return getattr(self._real, name)

    def forward_async(self, slot, batch):
        tokens = [VOCABULARY[number] for number in batch.ids]
        texts = [
            " ".join(tokens[start + 1 : end - 1]).replace(" ##", "")
            for start, end in pairwise(batch.offsets)
        ]
        self._texts[slot] = texts
        self._redis.rpush("test:launched", *texts)
        self._real.forward_async(slot, batch)

    def forward_sync(self, slot):
        output, texts = self._real.forward_sync(slot), self._texts[slot]
        words = {word for text in texts for word in text.split()}
        if "crash" in words:
            os.kill(os.getpid(), signal.SIGKILL)
        while "hold" in words and not self._redis.blpop("test:release", 1):
            pass
        if "fail" in words or ("hiccup" in words and self._redis.set("test:hiccup", 1, nx=True)):
            raise RuntimeError("a fault for a test")
        output.pooled[["nan" in text.split() for text in texts]] = np.nan
        return output


if __name__ == "__main__":
    open_real = service.open_backend
    service.open_backend = lambda spec, tokenizer, config, gpu: FaultyBackend(
        open_real(spec, tokenizer, config, gpu), config.redis
    )
    main()
