"""Times several engines fairly."""

import functools
import itertools
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

_ROUNDS = 3
_LEAST_CALLS = 3
_SETTLE_SECONDS = 0.15  # idle worker threads spin for a while, and would slow the next engine


def once(function: Callable[[Any], Any], inputs: Any) -> float:
    start = time.perf_counter()
    function(inputs)
    return time.perf_counter() - start


def time_block(
    function: Callable[[Any], Any], inputs: Sequence[Any], seconds: float
) -> list[float]:
    """The duration of each call, rotating among the inputs so that no cache holds them all."""
    for arguments in inputs[:2]:
        function(arguments)
    durations: list[float] = []
    deadline = time.perf_counter() + seconds
    for arguments in itertools.cycle(inputs):
        start = time.perf_counter()
        function(arguments)
        end = time.perf_counter()
        durations.append(end - start)
        if end > deadline and len(durations) >= _LEAST_CALLS:
            break
    return durations


def time_in_turns(blocks: Mapping[str, Callable[[], list[float]]]) -> dict[str, float]:
    """The median seconds a call for each engine, from alternating blocks of calls."""
    durations: dict[str, list[float]] = {name: [] for name in blocks}
    for _ in range(_ROUNDS):
        for name, block in blocks.items():
            time.sleep(_SETTLE_SECONDS)
            durations[name] += block()
    return {name: statistics.median(times) for name, times in durations.items()}


def time_engines(
    engines: Mapping[str, Callable[[Any], Any]], inputs: Sequence[Any], seconds: float = 0.2
) -> dict[str, float]:
    return time_in_turns(
        {
            name: functools.partial(time_block, engine, inputs, seconds)
            for name, engine in engines.items()
        }
    )


def show(seconds: float) -> str:
    return f"{seconds * 1e6:.1f} µs" if seconds < 1e-3 else f"{seconds * 1e3:.2f} ms"
