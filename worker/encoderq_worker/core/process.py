"""The cores that a worker may use, and the settings that each of its processes runs with."""

import gc
import sys
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import tokenizers

from encoderq._malloc import keep_freed_buffers, return_freed_memory

#: Rust's own count, which heeds the affinity mask and the quota of either version of cgroups.
USABLE_CORES = tokenizers.get_max_threads()

# A stage that returns from Redis or CUDA waits up to this long for the GIL. The default is 5 ms.
_SWITCH_INTERVAL_S = 0.0001
# Several requests are tokenised at once, and waking every core for each costs more than it gains.
_THREADS_A_TOKENISING = 4
_ALLOCATIONS_A_COLLECTION = 50_000
_CORES_A_PAIR, _MOST_PAIRS = 4, 4


def default_frontends(cores: int) -> int:
    """The number of front ends for a GPU: a live and a bulk one for every few cores."""
    return 2 * min(cores // _CORES_A_PAIR, _MOST_PAIRS)


def tune_for_serving(bulk_frontends: int = 1) -> None:
    """Bulk front ends share the tokenising threads, or live work would have to wait for a core."""
    sys.setswitchinterval(_SWITCH_INTERVAL_S)
    keep_freed_buffers()
    tokenizers.set_max_threads(max(min(USABLE_CORES, _THREADS_A_TOKENISING) // bulk_frontends, 1))
    # Requests hold no cycles, and a collection that walked all of start-up's objects would stall
    # every stage.
    gc.freeze()
    gc.set_threshold(_ALLOCATIONS_A_COLLECTION)


def collect_garbage(gone: weakref.ref[Any] | None = None) -> None:
    """Free what a model has left, of which `gone` is a part."""
    gc.collect()
    if gone and gone():
        # It was there before `tune_for_serving`, so this once all objects are walked.
        gc.unfreeze()
        gc.collect()
        gc.freeze()
    return_freed_memory()


def free_memory_bytes() -> int:
    """What this process could still take, also within a container's limit."""
    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # there is no limit
        limit = int(Path("/sys/fs/cgroup/memory.max").read_bytes())
        free = min(free, limit - psutil.Process().memory_info().rss)
    return int(free)
