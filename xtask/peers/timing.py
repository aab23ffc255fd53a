"""What both peers share: the request from `cargo xtask bench-losses`, and the way to time."""

import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

Case = dict[str, Any]

WARM_UP_SECONDS = 0.2
MEASURED_SECONDS = 0.7
MIN_CALLS = 3


def request() -> tuple[Case, str, int]:
    """Returns the case, the device and the number of threads."""
    path, device, threads = sys.argv[1:]
    if sys.platform == "linux":
        # XLA sizes its pool by the processors that it may use.
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(threads)])
    return json.loads(Path(path).read_text()), device, int(threads)


def median_ms(call: Callable[[], object]) -> float:
    def repeat(seconds: float, least: int) -> list[float]:
        times: list[float] = []
        end = time.perf_counter() + seconds
        while len(times) < least or time.perf_counter() < end:
            started = time.perf_counter()
            call()
            times.append(time.perf_counter() - started)
        return times

    call()  # Compiles.
    repeat(WARM_UP_SECONDS, 1)
    return 1e3 * statistics.median(repeat(MEASURED_SECONDS, MIN_CALLS))
