"""Reading back what was saved."""

from os import PathLike
from pathlib import Path

from lab.records import progress
from lab.records.capturefolder import is_capture
from lab.records.errors import LabError
from lab.records.points import is_store
from lab.results.capture import Capture, load_capture
from lab.results.sweep import Sweep
from lab.results.timeline import Timeline, load_timeline


@progress.shown("load")
def load(path: str | PathLike[str]) -> Timeline | Sweep | Capture:
    """A `Timeline` from the lab's or the Intercept Layer's trace, a `Sweep` from a store, or a
    `Capture` from its folder.

    It needs no OpenCL device, and runs no code.
    """
    file = Path(path).expanduser()
    progress.tell(f"reading {file.name}")
    if is_capture(file):
        return load_capture(file)
    if is_store(file):
        return Sweep.from_store(file)
    if file.is_dir():
        raise LabError(f"{file} is a folder, but holds neither a capture nor a sweep's store.")
    return load_timeline(file)
