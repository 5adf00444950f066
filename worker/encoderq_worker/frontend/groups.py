"""Joins small requests into one for the engine, whose Python costs as much for each request."""

import math
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from encoderq_worker.engine.core import EngineInfo
from encoderq_worker.engine.request import EngineOutput, EngineRequest
from encoderq_worker.frontend.request import Request

#: Requests, each with the engine's input for it alone.
Group = list[tuple[Request, EngineRequest]]

# A group runs until the last of its deadlines, so they must be this close.
_DEADLINES_WITHIN_S = 0.02


def form_groups(members: Group, engine: EngineInfo) -> Iterator[Group]:
    """Give one lane's requests in groups that each fit a batch. Only like requests share one."""
    alike: defaultdict[object, Group] = defaultdict(list)
    for member in members:
        made = member[1]
        if made.wants:
            alike[made.key].append(member)
        else:
            due = made.deadline < math.inf and made.deadline // _DEADLINES_WITHIN_S
            alike[made.normalize, due, made.share].append(member)
    for same in alike.values():
        first = texts = tokens = 0
        for end, (_, made) in enumerate(same):
            texts, tokens = texts + len(made.lengths), tokens + len(made.ids)
            if end > first and (texts > engine.max_batch_size or tokens > engine.group_num_tokens):
                yield same[first:end]
                first, texts, tokens = end, len(made.lengths), len(made.ids)
        yield same[first:]


def join(group: Group) -> EngineRequest:
    """The engine's input for a group, under the key of its first member."""
    inputs = [made for _, made in group]
    if len(inputs) == 1:
        return inputs[0]
    return EngineRequest(
        inputs[0].key,
        inputs[0].lane,
        max([each.deadline for each in inputs]),
        np.concatenate([each.ids for each in inputs], dtype=np.int32),
        [length for each in inputs for length in each.lengths],
        sum([each.output_bytes for each in inputs]),
        inputs[0].normalize,
        share=inputs[0].share,
    )


def split(group: Group, output: EngineOutput) -> list[EngineOutput]:
    """Each member's own output."""
    if len(group) == 1:
        return [output]
    rows, failure, first, outputs = output.rows(0), output.failure, 0, []
    times = output.submitted_at, output.started_at, output.ended_at
    for _, made in group:
        end = first + len(made.lengths)
        outputs.append(EngineOutput(made.key, failure, made.lengths, {0: rows[first:end]}, *times))
        first = end
    return outputs
