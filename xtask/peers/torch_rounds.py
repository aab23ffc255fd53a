"""What `bench-train`'s peers share: the request, the clock and the memory gauge."""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch


def resident(figure: str) -> int | None:
    status = Path("/proc/self/status")
    if not status.exists():
        return None
    line = next(line for line in status.read_text().splitlines() if line.startswith(figure))
    return 1024 * int(line.split()[1])


class Round:
    """Make it after the imports, whose memory is not counted."""

    def __init__(self) -> None:
        folder, self.device, threads = sys.argv[1:]
        self.folder, self.threads = Path(folder), int(threads)
        request = json.loads((self.folder / "request.json").read_text())
        self.work: str = request["work"]
        self.settings: dict[str, Any] = request["settings"]
        self.at_start = resident("VmRSS")
        torch.set_num_threads(self.threads)
        # Burn's products may use TF32 too.
        torch.backends.cuda.matmul.allow_tf32 = True

    def seconds(self, work: Callable[[], object]) -> float:
        started = time.perf_counter()
        work()
        if self.device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - started

    def report(self, per_second: float, **more: object) -> None:
        peak = resident("VmHWM")
        if self.device == "cuda":
            peak = torch.cuda.max_memory_reserved()
        elif peak and self.at_start:
            peak -= self.at_start
        print(json.dumps({"per_second": per_second, "peak_mb": peak and peak / 1e6, **more}))
