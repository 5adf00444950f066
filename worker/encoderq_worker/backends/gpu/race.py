"""Finds the fastest of several ways to launch the same work."""

from collections.abc import Callable, Sequence

import cupy

_LAUNCHES = 4
_ROUNDS = 3


def fastest(launches: Sequence[Callable[[], None]]) -> int:
    """Its index. Each runs in a graph on the current stream, so that Python's time is left out."""
    if len(launches) == 1:
        return 0
    stream = cupy.cuda.get_current_stream()
    graphs = []
    for launch in launches:
        stream.begin_capture()
        for _ in range(_LAUNCHES):
            launch()
        graphs.append(stream.end_capture())
    times = []
    # They take turns, because the GPU's clock drifts.
    for _ in range(_ROUNDS):
        for index, graph in enumerate(graphs):
            start, end = cupy.cuda.Event(), cupy.cuda.Event()
            graph.launch(stream)
            start.record(stream)
            graph.launch(stream)
            end.record(stream)
            end.synchronize()
            times.append((cupy.cuda.get_elapsed_time(start, end), index))
    return min(times)[1]
