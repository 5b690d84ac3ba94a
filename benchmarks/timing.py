"""Times calls in steady state, and prints rows that `python -m benchmarks` gathers."""

import json
import os
import time
from dataclasses import dataclass

import numpy as np

_LEAST_TURNS, _TURN_S = 4, 0.1


@dataclass
class Timing:
    mean_ms: float
    p99_ms: float
    calls: int


def durations_ms(call, seconds, least):
    times, end = [], time.perf_counter() + seconds
    while len(times) < least or time.perf_counter() < end:
        start = time.perf_counter()
        call()
        times.append(1e3 * (time.perf_counter() - start))
    return times


def summary(times):
    return Timing(float(np.mean(times)), float(np.percentile(times, 99)), len(times))


def timed(call, seconds=5.0, least=10, warm_s=1.5):
    """The mean over at least `least` calls and `seconds`, after a warm-up that lets kernels compile."""
    durations_ms(call, warm_s, 2)
    return summary(durations_ms(call, seconds, least))


def side_by_side(calls, seconds, least=3, between=lambda: None):
    """Times warm calls in turns of `least` or more, so that a change in the machine's speed falls on all."""
    times, turns = [[] for _ in calls], 0
    while (turns := turns + 1) <= _LEAST_TURNS or sum(times[0]) < 1e3 * seconds:
        for call, own in zip(calls, times, strict=True):
            between()
            own += durations_ms(call, _TURN_S, least)
    return [*map(summary, times)]


def report(work, size, ours, theirs=None, against=None, target=None):
    """One row. `ours` and `theirs` are `Timing`s or milliseconds; `target` is the least theirs / ours."""
    ours, theirs = (Timing(t, None, 1) if isinstance(t, float) else t for t in (ours, theirs))
    row = {"work": work, "size": size, "ours": vars(ours), "against": against, "target": target}
    line = f"{work:<34}{size:>14}  {_shown(ours)}"
    if theirs:
        row |= {"theirs": vars(theirs), "ratio": theirs.mean_ms / ours.mean_ms}
        line += f"  | {against} {_shown(theirs)} | {row['ratio']:.2f}x"
        if target:
            line += f" (target {target:.2f}x: {'met' if row['ratio'] >= target else 'MISSED'})"
    print(line, flush=True)
    if path := os.environ.get("BENCHMARK_ROWS"):
        with open(path, "a") as rows:
            print(json.dumps(row), file=rows)


def _shown(timing):
    return f"{timing.mean_ms:9.3f} ms" + (f" (p99 {timing.p99_ms:.3f})" if timing.p99_ms else "")
