"""What may come next in a text with Whisper's timestamps.

Each segment's words stand between two timestamps, and no timestamp is earlier than one before it.
"""

import numpy as np

from encoderq_kernels.reference import Ints
from encoderq_worker.models.stacks import TimeRules


def next_rules(rules: TimeRules, tokens: Ints, known: Ints, written: Ints) -> tuple[Ints, Ints]:
    """Each sequence's `rule` and `earliest`, as in `ROW`.

    Args:
        rules: The model's.
        tokens: A row for each sequence, with zeros after its end.
        known: How many tokens each has.
        written: How many of those come after its prompt.
    """
    each = np.arange(len(tokens))
    last, before = (tokens[each, known - back] >= rules.first_id for back in (1, 2))
    is_closing = last & ~before & (written > 1)
    rule = np.select(
        [written == 0, is_closing, last], [rules.opening, rules.time, rules.text], rules.either
    )
    # The next segment may start when the last one ends, but each must take some time.
    return rule, np.maximum(tokens.max(axis=1) + ~is_closing, rules.first_id)
