"""Recording code that knows nothing of the lab, and making jobs of its launches."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from numbers import Integral
from os import PathLike
from pathlib import Path
from time import perf_counter

import pandas as pd

from lab.capture.journal import SNAPSHOT_LIMIT
from lab.capture.layer.running import run_under_layer
from lab.capture.log import CaptureLog
from lab.capture.replay import Replay
from lab.capture.session import mark, recording
from lab.capture.tables import trace_of
from lab.jobs.job import Job
from lab.jobs.work import Chain
from lab.records.capturefolder import read_capture, write_capture
from lab.records.errors import LabError, listed
from lab.records.launches import Steps
from lab.records.trace import Trace
from lab.records.units import parse_size
from lab.results.timeline import Timeline


class Capture:
    """What a program did. If it was captured with `jobs=True`, its launches can be run again."""

    def __init__(self, record: CaptureLog | Trace, steps: Steps | None) -> None:
        self._record, self._kept_steps = record, steps

    @cached_property
    def timeline(self) -> Timeline:
        """The first use waits for any command that is still running."""
        self._refuse_if_running()
        return Timeline(
            trace_of(self._record) if isinstance(self._record, CaptureLog) else self._record
        )

    @property
    def launches(self) -> pd.DataFrame:
        """A row for each launch, in order. `reason` says why it cannot be a job, if it cannot."""
        rows = [
            (each.name, each.global_size, each.local_size, each.refusal or each.lack)
            for each in self._steps.launches
        ]
        table = pd.DataFrame(rows, columns=["name", "global_size", "local_size", "reason"])
        table.insert(1, "call", table.groupby("name").cumcount())
        return table

    def job(self, name: str, call: int = 0) -> Job:
        """One launch of a kernel, on copies of its data as it was then. -1 is the last call."""
        launches = self._steps.launches
        if not (own := [each for each in launches if each.name == name]):
            names = listed(dict.fromkeys(each.name for each in launches)) or "none"
            raise LabError(f"No kernel {name!r} was launched. The capture has {names}.")
        if not isinstance(call, Integral) or not -len(own) <= call < len(own):
            raise LabError(f"call={call!r}, but the calls of {name} are 0 to {len(own) - 1}.")
        if reason := own[call].refusal or own[call].lack:
            raise LabError(f"Call {call} of {name} cannot be a job, because {reason}.")
        return self._replay.job(own[call])

    def chain(self) -> Chain:
        """All the launches in order on shared arrays, with the uploads, fills and copies."""
        if not (launches := self._steps.launches):
            raise LabError("No kernel was launched, so there is no chain.")
        if refused := next((each for each in launches if each.refusal), None):
            raise LabError(f"{refused.name} cannot be in a chain, because {refused.refusal}.")
        if self._steps.gap:
            raise LabError(f"Some of the chain's data is missing, because {self._steps.gap}.")
        try:
            return self._replay.chain()
        except MemoryError as error:
            raise LabError(f"The chain's buffers do not fit in memory: {error}.") from error

    def save(self, folder: str | PathLike[str]) -> None:
        """Write the timeline, sources and snapshots, for `lab.load`."""
        write_capture(self.timeline.trace, self._kept_steps, Path(folder).expanduser())

    @property
    def _steps(self) -> Steps:
        self._refuse_if_running()
        if self._kept_steps is None:
            raise LabError("This capture kept no launches. Make it with jobs=True, or --jobs.")
        return self._kept_steps

    @cached_property
    def _replay(self) -> Replay:
        return Replay(self._steps)

    def _refuse_if_running(self) -> None:
        if isinstance(self._record, CaptureLog) and self._record.is_on:
            raise LabError("The capture is still running. Use it after the `with`.")

    def __repr__(self) -> str:
        if self._kept_steps is None:
            return "<Capture of a timeline, with no jobs>"
        launches = self._kept_steps.launches
        names = ", ".join(dict.fromkeys(each.name for each in launches)) or "any kernel"
        return f"<Capture of {len(launches)} launch(es) of {names}>"


@contextmanager
def capture(
    title: str = "The captured code", jobs: bool = False, snapshot_limit: int | str = SNAPSHOT_LIMIT
) -> Iterator[Capture]:
    """Record the kernels, copies, fills, maps, builds and waits of every thread.

    Queues made inside it have profiling turned on; older ones need it already.
    jobs: also keep each launch's source, arguments and data. That disturbs the timeline.
    snapshot_limit: the most bytes of such data, as a number or like "4Gi".
    """
    with recording(log := _new_log(title, jobs, snapshot_limit)):
        yield _capture_of(log)


def capture_executable(
    command: Sequence[str], jobs: bool, snapshot_limit: int | str
) -> tuple[Capture, int]:
    """Capture an executable, and also return its exit status."""
    log = _new_log(Path(command[0]).name, jobs, snapshot_limit)
    return _capture_of(log), run_under_layer(command, log)


def load_capture(folder: Path) -> Capture:
    return Capture(*read_capture(folder))


@contextmanager
def span(name: str) -> Iterator[None]:
    """Mark host work on the timeline of the running capture, if there is one."""
    start = perf_counter()
    try:
        yield
    finally:
        mark(str(name), start)


def _new_log(title: str, jobs: bool, snapshot_limit: int | str) -> CaptureLog:
    limit = parse_size(snapshot_limit)
    return CaptureLog(title, limit if jobs else None)


def _capture_of(log: CaptureLog) -> Capture:
    return Capture(log, log.journal.steps if log.journal else None)
