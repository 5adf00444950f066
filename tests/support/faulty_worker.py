"""`encoderq`, with a real back end that misbehaves on the words in `FAULTS`.

hold    the batch does not finish before something is pushed to the list `test:release`
fail    the engine raises
hiccup  the engine raises, the first time only
nan     that text's vector is NaN
crash   the engine's process is killed
lost    the device is gone

The text "segfault" kills the process that tokenises it. TEST_FREE_BYTES is how much memory
seems to be free.

Every text that is launched goes to the list `test:launched`, as its tokens joined up, and every
text that is tokenised to the set `test:tokenised`.
"""

import os
import signal
import sys
from contextlib import suppress
from itertools import pairwise

import numpy as np
from redis.backoff import ConstantBackoff
from redis.exceptions import OutOfMemoryError
from redis.retry import Retry

from encoderq.connection import connect
from encoderq_ops.cli import main
from encoderq_worker.app import model_manager
from encoderq_worker.backends.base import EngineLost
from tests.support.models import VOCABULARY


def _redis():
    return connect(sys.argv[sys.argv.index("--redis") + 1], Retry(ConstantBackoff(0.05), -1))


class FaultyTokenizer(model_manager.Tokenizer):
    def __init__(self, spec):
        super().__init__(spec)
        self._redis = _redis()

    def encode(self, texts):
        if texts:
            with suppress(OutOfMemoryError):
                self._redis.sadd("test:tokenised", *(str(text)[:16] for text in texts))
        if "segfault" in texts:
            os.kill(os.getpid(), signal.SIGKILL)
        return super().encode(texts)


class FaultyBackend:
    def __init__(self, real):
        self._real = real
        self._redis = _redis()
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
        with suppress(OutOfMemoryError):
            self._redis.rpush("test:launched", *texts)
        self._real.forward_async(slot, batch)

    def forward_sync(self, slot):
        output, texts = self._real.forward_sync(slot), self._texts[slot]
        words = {word for text in texts for word in text.split()}
        if "crash" in words:
            os.kill(os.getpid(), signal.SIGKILL)
        if "lost" in words:
            raise EngineLost("a fault for a test")
        while "hold" in words and not self._redis.blpop("test:release", 1):
            pass
        if "fail" in words or ("hiccup" in words and self._redis.set("test:hiccup", 1, nx=True)):
            raise RuntimeError("a fault for a test")
        output.pooled[["nan" in text.split() for text in texts]] = np.nan
        return output


if __name__ == "__main__":
    open_real = model_manager.open_backend
    model_manager.open_backend = lambda *arguments: FaultyBackend(open_real(*arguments))
    model_manager.Tokenizer = FaultyTokenizer
    if free_bytes := os.environ.get("TEST_FREE_BYTES"):
        model_manager.free_memory_bytes = lambda: int(free_bytes)
    main()
