"""Gets answers to cases: from a back end in this process, or from the reference library."""

import json
import math
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from copy import deepcopy
from pathlib import Path
from typing import Any

from encoderq_ops.verify.cases import Case
from encoderq_worker import ModelSpec, StartupError, WorkerConfig
from encoderq_worker.backends.base import Backend
from encoderq_worker.core.errors import RequestFailure
from encoderq_worker.engine.micro_batch import RequestSlice
from encoderq_worker.engine.packing import pack, unpack
from encoderq_worker.engine.request import EngineOutput, RequestState
from encoderq_worker.models.tokenization.tokenizer import Tokenizer
from encoderq_worker.tasks import tasks_of
from encoderq_worker.tasks.fields import Fields
from encoderq_worker.tasks.sequences import Sequences

#: A task's result, and in `ids` each text's token ids.
Answer = dict[str, Any]

_NO_LIMITS = WorkerConfig(max_texts=sys.maxsize, max_text_chars=sys.maxsize)


def ask_backend(
    spec: ModelSpec, tokenizer: Tokenizer, backend: Backend, case: Case, alone: bool = False
) -> Answer:
    """Answer as a worker would, with no queue. `alone` gives each text a batch of its own."""
    values = deepcopy(case)
    try:
        params = tasks_of(spec)[values.pop("task")](Fields(values, spec, _NO_LIMITS))
        sequences = Sequences.join(list(params.tokenize(tokenizer)))
        state = RequestState(params.engine_request(sequences, tokenizer, 0, "live", math.inf))
    except RequestFailure as failure:
        raise StartupError(f"a worker would refuse these texts: {failure.message}") from None
    for part in _slices(state, 1 if alone else backend.max_batch_size, backend.max_num_tokens):
        batch = pack([part])
        backend.forward_async(0, batch)
        for _, rows, broken in unpack([part], batch, backend.forward_sync(0)):
            if broken is not None:
                raise StartupError(f"the {backend.device} gave NaN or infinity for text {broken}")
            state.parts[part.first] = rows
    result = params.result(EngineOutput(0, None, state.lengths, state.parts))
    return {**result, "ids": [ids.tolist() for ids in sequences.tokens]}


def _slices(state: RequestState, most_texts: int, most_tokens: int) -> Iterator[RequestSlice]:
    first, count, offsets = 0, len(state.lengths), state.offsets
    for end in range(1, count + 1):
        if end in (count, first + most_texts) or offsets[end + 1] - offsets[first] > most_tokens:
            yield RequestSlice(state, first, end)
            first = end


def ask_reference(
    python: str, root: Path, cases: list[Case], dtype: str = "float32"
) -> list[Answer]:
    """Get the reference's answers for the model in `root`. `python` has sentence-transformers."""
    with tempfile.TemporaryDirectory() as folder:
        asked, answered = Path(folder, "cases.json"), Path(folder, "answers.json")
        asked.write_text(json.dumps(cases))
        # -E: a PYTHONPATH that suits us would give it our tokenizers, which is too new for it.
        paths = Path(__file__).with_name("reference.py"), root, asked, answered
        command = [python, "-E", *map(str, paths), dtype]
        try:
            done = subprocess.run(command, capture_output=True, text=True, check=False)
        except OSError as error:
            raise StartupError(f"cannot run {python}: {error.strerror}") from error
        if done.returncode:
            cause = done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}"
            raise StartupError(f"the reference failed; it needs sentence-transformers 6 ({cause})")
        if not answered.exists():
            raise StartupError(f"{python} gave no answers; is it a Python interpreter?")
        return list(json.loads(answered.read_text()))
