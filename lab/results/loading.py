"""Reading back what was saved."""

from os import PathLike
from pathlib import Path

from lab.records.points import is_store
from lab.results.sweep import Sweep
from lab.results.timeline import Timeline, load_timeline


def load(path: str | PathLike[str]) -> Timeline | Sweep:
    """A `Timeline` from the lab's or the Intercept Layer's trace, or a `Sweep` from a store.

    It needs no OpenCL device, and runs no code.
    """
    file = Path(path).expanduser()
    return Sweep.from_store(file) if is_store(file) else load_timeline(file)
