"""Memory, as Linux counts it."""

import re
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

STATUS = Path("/proc/self/status")


def status_bytes(field: str) -> int:
    """Not from getrusage, whose peak a child inherits."""
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", STATUS.read_text())[0])


def peak_megabytes(prepare: Callable[[], Callable[[], object]]) -> float:
    """The most that the work which `prepare` returns adds to a new process."""
    with ProcessPoolExecutor(1, get_context("spawn")) as child:
        return child.submit(_peak_bytes, prepare).result() / 1e6


def _peak_bytes(prepare: Callable[[], Callable[[], object]]) -> int:
    work = prepare()
    before = status_bytes("VmRSS")
    work()
    return status_bytes("VmHWM") - before
