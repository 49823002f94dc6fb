"""Reading back what was saved."""

from os import PathLike
from pathlib import Path

from lab.records import progress
from lab.records.capturefolder import is_capture
from lab.records.errors import LabError
from lab.records.points import is_store
from lab.records.tuningfolder import is_tuning
from lab.results.capture import Capture, load_capture
from lab.results.sweep import Sweep
from lab.results.timeline import Timeline, load_timeline
from lab.results.tuning import Tuning, load_tuning


@progress.shown("load")
def load(path: str | PathLike[str]) -> Timeline | Sweep | Capture | Tuning:
    """A `Timeline` from the lab's or the Intercept Layer's trace, a `Sweep` from a store, or a
    `Capture` or a `Tuning` from its folder.

    It needs no OpenCL device, and runs no code.
    """
    file = Path(path).expanduser()
    progress.tell(f"reading {file.name}")
    if is_capture(file):
        return load_capture(file)
    if is_tuning(file):
        return load_tuning(file)
    if is_store(file):
        return Sweep.from_store(file)
    if file.is_dir():
        raise LabError(f"{file} is a folder, but holds no capture, tuning or sweep's store.")
    return load_timeline(file)
