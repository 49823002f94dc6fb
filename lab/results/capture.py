"""Recording code that knows nothing of the lab, and making jobs of its launches."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from numbers import Integral
from os import PathLike
from pathlib import Path
from time import perf_counter

import pandas as pd

from lab.capture.chains import chain_of, up_to
from lab.capture.journal import SNAPSHOT_LIMIT, Journal
from lab.capture.layer.applying import Applier
from lab.capture.layer.running import run_under_layer
from lab.capture.log import CaptureLog
from lab.capture.replay import Replay
from lab.capture.session import mark, recording
from lab.capture.tables import trace_of
from lab.devices.discovery import discover
from lab.jobs.job import Job
from lab.jobs.work import Chain
from lab.records import progress
from lab.records.capturefolder import read_capture, write_capture
from lab.records.errors import LabError, listed
from lab.records.launches import Steps
from lab.records.plan import Plan
from lab.records.trace import Trace
from lab.records.units import counted, parse_size
from lab.results.run import run
from lab.results.timeline import Timeline
from lab.results.tuning import Tuning, load_tuning

Names = str | Iterable[str] | None
_MOST_NAMED = 3


class Capture:
    """What a program did. If it was captured with `jobs=True`, its launches can be run again.

    status: the exit status of a `lab.Program`, and otherwise None.
    """

    def __init__(self, record: CaptureLog | Trace, steps: Steps | None) -> None:
        self._record, self._kept_steps = record, steps
        self.status: int | None = None
        self._is_confirmed = False  # its whole chain has been held against the program

    @cached_property
    def timeline(self) -> Timeline:
        """The first use waits for any command that is still running."""
        self._finish()
        return Timeline(
            trace_of(self._record) if isinstance(self._record, CaptureLog) else self._record
        )

    @property
    def launches(self) -> pd.DataFrame:
        """A row for each launch, in order. `reason` says why it cannot be a job, if it cannot."""
        rows = [
            (each.name, each.global_size, each.local_size, reason)
            for each, reason in zip(self._steps.launches, self._reasons, strict=True)
        ]
        table = pd.DataFrame(rows, columns=["name", "global_size", "local_size", "reason"])
        table.insert(1, "call", table.groupby("name").cumcount())
        return table

    def job(self, name: str, call: int = 0) -> Job:
        """One launch of a kernel, on copies of its data as it was then. -1 is the last call."""
        launches = self._steps.launches
        if not (own := [row for row, each in enumerate(launches) if each.name == name]):
            names = listed(dict.fromkeys(each.name for each in launches)) or "none"
            raise LabError(
                f"No kernel {name!r} was launched. The capture has {names}.{self.failure_note}"
            )
        if not isinstance(call, Integral) or not -len(own) <= call < len(own):
            raise LabError(f"call={call!r}, but the calls of {name} are 0 to {len(own) - 1}.")
        if reason := self._reasons[row := own[call]]:
            raise LabError(f"Call {call} of {name} cannot be a job, because {reason}.")
        if launches[row].lack:
            return self._retraced(row)
        return self.replay.job(launches[row], f"call {call % len(own)} of {name}")

    def chain(self, start: int = 0, stop: int | None = None) -> Chain:
        """Those rows of `launches` in order on shared arrays, with the uploads, fills and copies.

        Its first run is held against what the program gave.
        """
        if not (launches := self._steps.launches):
            raise LabError(f"No kernel was launched, so there is no chain.{self.failure_note}")
        are_rows = isinstance(start, Integral) and isinstance(stop, Integral | None)
        if not (are_rows and (rows := range(len(launches))[start:stop])):
            raise LabError(
                f"start={start!r} and stop={stop!r} choose none of the launches, whose rows are 0 "
                f"to {len(launches) - 1}."
            )
        if (row := next((row for row in rows if launches[row].refusal), None)) is not None:
            raise LabError(
                f"{launches[row].name} cannot be in a chain, because {launches[row].refusal}. It "
                f"is launch {row}, which chain(start, stop) can leave out."
            )
        try:
            return chain_of(self.replay, rows)
        except MemoryError as error:
            raise LabError(f"The chain's buffers do not fit in memory: {error}.") from error

    @property
    def summary(self) -> str:
        """How many of the launches can be jobs, and why the others cannot."""
        launches, programs = self._steps.launches, self._steps.programs
        if not launches:
            return f"No kernel was launched, so there are no jobs.{self.failure_note}"
        reasons = Counter(self._reasons)
        total, able = len(launches), reasons.pop("", 0)
        which = "None" if not able else "All" if able == total else able
        lines = [f"{which} of the {total} launches can be {'jobs' if able > 1 else 'a job'}."]
        if total == 1:
            lines = [f"The one launch {'can' if able else 'cannot'} be a job."]
        for reason, count in reasons.most_common():
            pairs = zip(launches, self._reasons, strict=True)
            names = dict.fromkeys(each.name for each, own in pairs if own == reason)
            more = ", and others" * (len(names) > _MOST_NAMED)
            whose = f"{counted(count, 'launch')} ({', '.join([*names][:_MOST_NAMED])}{more})"
            lines.append(f"For {whose}, the reason is that {reason}.")
        if able == total and (lacking := [each.lack for each in launches if each.lack]):
            lines.append(
                f"For {counted(len(lacking), 'launch')}, the job gets its data from a replay of "
                f"the launches before it, because {lacking[0]}."
            )
        if binaries := sum(
            e.program is not None and bool(programs[e.program].device) for e in launches
        ):
            lines.append(
                f"The source is not known for {counted(binaries, 'launch')}, which can therefore "
                "run only whole, on the program's own device. The program loaded binaries. If it "
                "has a cache of those, clear it and capture again, so that the lab sees them built."
            )
        return "\n".join(lines)

    def save(self, folder: str | PathLike[str]) -> None:
        """Write the timeline, sources and snapshots, for `lab.load`."""
        write_capture(self.timeline.trace, self._kept_steps, Path(folder).expanduser())

    @property
    def _steps(self) -> Steps:
        self._finish()
        if self._kept_steps is None:
            raise LabError("This capture kept no launches. Make it with jobs=True, or --jobs.")
        return self._kept_steps

    @property
    def failure_note(self) -> str:
        """What ends a message about missing launches, for the lab's own use."""
        return f" The run ended with status {self.status}." if self.status else ""

    @cached_property
    def replay(self) -> Replay:
        """What makes its jobs, for the lab's own use."""
        return Replay(self._steps)

    @cached_property
    def _reasons(self) -> list[str]:
        needs_own_data = not self._steps.can_be_retraced
        return [each.refusal or each.lack * needs_own_data for each in self._steps.launches]

    def _retraced(self, row: int) -> Job:
        """A launch with no snapshot gets its data by a replay, on its own device if possible."""
        own = next((d for d in discover() if d.name == self._steps.launches[row].device), None)
        plan = Plan(devices=own) if own else Plan()
        with progress.shown("job"):
            if not self._is_confirmed:
                progress.tell("checking that a replay gives what the program gave")
                run(self.chain(), plan)
                self._is_confirmed = True
            progress.tell("replaying the launches before it")
            parts, job = up_to(self.chain(), row)
            for part in parts:
                run(part, plan)
        return self.replay.made_of(self._steps.launches[row], job)

    def _finish(self) -> None:
        if isinstance(self._record, CaptureLog):
            if self._record.is_on:
                raise LabError("The capture is still running. Use it after the `with`.")
            if self._record.finish:
                self._record.finish(self._record)

    def __repr__(self) -> str:
        if self._kept_steps is None:
            return "<Capture of a timeline, with no jobs>"
        if isinstance(self._record, CaptureLog) and self._record.is_on:
            return "<Capture that is still running>"
        launches = self._steps.launches
        names = ", ".join(dict.fromkeys(each.name for each in launches)) or "any kernel"
        return f"<Capture of {counted(len(launches), 'launch')} of {names}>"


def capture(
    title: str = "The captured code",
    jobs: bool = False,
    snapshot_limit: int | str = SNAPSHOT_LIMIT,
    kernels: Names = None,
) -> AbstractContextManager[Capture]:
    """Record the kernels, copies, fills, maps, builds and waits of every thread.

    Queues made inside it have profiling turned on; older ones need it already.
    jobs: also keep each launch's source, arguments, data and results. That disturbs the timeline.
    snapshot_limit: the most bytes of such data, as a number or like "4Gi".
    kernels: the names of those to keep such data for. By default it is kept for all.
    """
    return _recorded(_new_log(title, jobs, snapshot_limit, kernels))


def capture_cell(jobs: bool) -> AbstractContextManager[Capture]:
    (log := _new_log("The cell", jobs, SNAPSHOT_LIMIT, None)).is_cell = True
    return _recorded(log)


@contextmanager
def _recorded(log: CaptureLog) -> Iterator[Capture]:
    with recording(log):
        yield _capture_of(log)


class Program:
    """A command, as a list such as ["./app", "input.dat"]. A Python script runs in this Python."""

    def __init__(self, command: Sequence[str | PathLike[str]]) -> None:
        is_list = isinstance(command, list | tuple) and command
        if not (is_list and all(isinstance(each, str | PathLike | Integral) for each in command)):
            raise LabError(
                f"lab.Program takes a command as a list, such as ['./app', 'input.dat'], and not "
                f"{command!r}."
            )
        self.command = tuple(os.fspath(e) if isinstance(e, PathLike) else str(e) for e in command)

    def capture(
        self,
        jobs: bool = False,
        apply: Tuning | str | PathLike[str] | None = None,
        *,
        snapshot_limit: int | str = SNAPSHOT_LIMIT,
        kernels: Names = None,
    ) -> Capture:
        """Run it to its end, with its own input and output.

        apply: a tuning or its folder, whose variants then run in place of the program's kernels.
        The other keywords are `lab.capture`'s.
        """
        journal = _new_log("", jobs, snapshot_limit, kernels).journal
        if not isinstance(apply, Tuning | str | PathLike | None):
            raise LabError(f"apply= takes a lab.Tuning or its folder, not {apply!r}.")
        if apply is None:
            return self.run(journal)
        tuning = apply if isinstance(apply, Tuning) else load_tuning(Path(apply).expanduser())
        captured = self.run(journal, applier := Applier(tuning.record.variants))
        applier.report()
        return captured

    def run(
        self, journal: Journal | None, applier: Applier | None = None, is_quiet: bool = False
    ) -> Capture:
        """One captured run, for the lab's own use."""
        captured = _capture_of(log := CaptureLog(Path(self.command[0]).name, journal))
        captured.status = run_under_layer(self.command, log, applier, is_quiet)
        return captured

    def __repr__(self) -> str:
        return f"lab.Program({list(self.command)})"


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


def _new_log(title: str, jobs: bool, snapshot_limit: int | str, kernels: Names) -> CaptureLog:
    limit, names = parse_size(snapshot_limit), [kernels] if isinstance(kernels, str) else kernels
    names = list(names) if isinstance(names, Iterable) else names
    if names is not None and not (
        isinstance(names, list) and names and all(isinstance(e, str) and e for e in names)
    ):
        raise LabError(f"kernels={kernels!r} must be one or more names of kernels.")
    if names and not jobs:
        raise LabError("Naming kernels chooses which become jobs, so it needs jobs=True or --jobs.")
    return CaptureLog(title, Journal(limit, names or ()) if jobs else None)


def _capture_of(log: CaptureLog) -> Capture:
    return Capture(log, log.journal.steps if log.journal else None)
