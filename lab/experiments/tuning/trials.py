"""Trying variants of one kernel: they are built and checked side by side, and timed in turns."""

import os
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from math import inf
from pathlib import Path
from queue import Empty, SimpleQueue
from tempfile import mkstemp
from threading import Event
from time import monotonic
from typing import Any, NamedTuple

import numpy as np

from lab.binding.binding import Binding
from lab.binding.refusals import refuse_overruns
from lab.compiler.variants.draft import LOSSY, Changes, Rewritten
from lab.devices import quirks, selectors
from lab.devices.discovery import Device
from lab.devices.guard import stopped_by
from lab.devices.threads import as_they_end, in_background
from lab.engine.run import prepare
from lab.experiments.isolated import InChild
from lab.experiments.measuring import Budget, Candidate, measure
from lab.experiments.sweeping.transports import failures_into
from lab.experiments.tuning.launching import (
    Launcher,
    Runnable,
    StoredArray,
    StoredCase,
    StoredLaunch,
)
from lab.experiments.verifying.answers import answer_of, unsplit, with_other_data
from lab.jobs.job import Job
from lab.jobs.scratch import Scratch
from lab.jobs.work import is_plain_job
from lab.memory.elements import as_bytes
from lab.memory.mismatch import Tolerance
from lab.records import progress
from lab.records.errors import LabError, trying_to
from lab.records.plan import Plan
from lab.records.points import Point
from lab.records.units import counted
from lab.records.variants import Call

_MOST_CHILDREN = 6
_LONG_SECONDS = 0.05  # for a launch, which is then not repeated for nothing
_COPIES = 3  # of a launch's arrays that a child may hold
_TIMES_AS_LONG, _COMPILE_SECONDS = (
    30,
    8.0,
)  # which a first launch may take, before it counts as hung


class Example(NamedTuple):
    """A launch with its data, and the answers that a variant must give.

    is_telling: a wrong kernel would hardly give them.
    """

    call: Call
    job: Job
    binding: Binding
    stored: StoredLaunch
    is_telling: bool


def example_of(job: Job, call: Call, device: Device, folder: Path) -> Example:
    plain = job if is_plain_job(job) else Scratch(job, as_arrays=True).work
    refuse_overruns(binding := prepare(plain, Plan(devices=device)))
    answer = with_other_data(answer_of(plain, binding, device, None), plain, binding, device)
    if not binding.arguments:
        raise LabError("It has no arrays, so there is no result to check a variant by.")
    files: dict[int, Path] = {}

    def file_of(array: Any) -> Path:
        if id(array) not in files:
            descriptor, path = mkstemp(dir=folder)
            with trying_to("write", path), open(descriptor, "wb") as file:
                file.write(
                    as_bytes(np.ascontiguousarray(array, array.dtype.newbyteorder("="))).data
                )
            files[id(array)] = Path(path)
        return files[id(array)]

    arrays = {
        (own := each.argument).positions: StoredArray(
            own.name, binding.compared_as(own), bool(each.reads), bool(each.writes)
        )
        for each in binding.usages
    }
    cases = []
    for start, end, is_made_up, _ in answer.cases:
        ends = (
            b if own.writes else a for a, b, own in zip(start, end, arrays.values(), strict=True)
        )
        both = (dict(zip(arrays, map(file_of, each), strict=True)) for each in (start, ends))
        cases.append(StoredCase(next(both), next(both), is_made_up))
    launch = replace(unsplit(plain, binding, answer.cases[0].end), arrays={})
    stored = StoredLaunch(launch, call.offset, arrays, cases, binding.depends_on_order)
    return Example(call, job, binding, stored, not answer.is_idle or len(cases) > 1)


@dataclass(eq=False)
class Try:
    """edit: the name of the user's own variant that the changes were made to, if any.
    point: its status, and its latest timings.
    """

    edit: str
    changes: Changes
    made: Rewritten
    point: Point = field(default_factory=lambda: Point({}))
    error: float = 0.0
    first_seconds: float = 0.0  # in its check, while other children ran too
    child: InChild | None = None  # that has built it

    @property
    def words(self) -> str:
        words = [self.edit] * bool(self.edit) + [each for _, each in self.made.words]
        return "; ".join(words) or "the original"

    @property
    def is_ok(self) -> bool:
        return self.point.status == "ok"

    @property
    def is_lossy(self) -> bool:
        return any(name in LOSSY for name in self.changes.made)

    @property
    def seconds(self) -> float:
        return float(np.median(self.point.samples)) if self.point.samples else inf

    def refuse_as_inexact(self, most: float) -> None:
        if self.is_ok:
            self.point.status = "wrong"
            self.point.message = (
                f"Its error of {self.error:.2g} is over the {most:g} that is allowed."
            )

    def runnable(self, call: Call) -> Runnable:
        return Runnable(self.made.source, *self.made.reshaping.sizes_for(call) or ((), ()))


class Children:
    """The processes that launch on one device. In each, a driver builds one program at a time."""

    def __init__(
        self, device: Device, settings: Mapping[str, str] | None, most: int = _MOST_CHILDREN
    ) -> None:
        self.device, arguments = device, (selectors.address_of(device), settings)
        with nullcontext() if settings is None else quirks.users_own_environment():
            count = min(os.cpu_count() or 1, most)
            self._all = [InChild(Launcher, arguments, None, is_quiet=True) for _ in range(count)]
        self._closing, self._checks = Event(), list[Future[None]]()
        for each in self._all:
            each.start()

    def allow(self, seconds: float | None, deadline: float) -> None:
        """`seconds` is what a launch of the original takes."""
        for each in self._all:
            each.timeout = seconds and _TIMES_AS_LONG * seconds + _COMPILE_SECONDS
            each.deadline = deadline

    def check(
        self,
        tries: Sequence[Try],
        example: Example,
        tolerance: Tolerance,
        is_thorough: bool = False,
    ) -> None:
        """Those that the deadline leaves no time for keep no child."""
        if not tries:
            return
        waiting = SimpleQueue[Try]()
        for each in tries:
            waiting.put(each)

        def work(child: InChild) -> None:
            with suppress(Empty), stopped_by(self._closing):
                while not self._closing.is_set() and monotonic() < child.deadline:
                    (each := waiting.get_nowait()).child = child
                    with failures_into(each.point):
                        asked = example.stored, each.runnable(example.call)
                        error, each.first_seconds = child.check(
                            *asked, None if each.is_lossy else tolerance, is_thorough
                        )
                        each.error = max(each.error, error)
                    if each.point.status == "wrong":  # it may have written anywhere in the child
                        child.close()

        size = sum(each.array.nbytes for each in example.binding.arguments)
        room = max(self.device.memory // (2 * _COPIES * size), 1)
        progress.tell(f"building and checking {counted(len(tries), 'variant')}")
        self._checks = [in_background(work, e) for e in self._all[: min(room, len(tries))]]
        for future in as_they_end(self._checks):
            future.result()

    def time(
        self,
        tries: Sequence[Try],
        example: Example,
        budget: Budget,
        baseline: Try | None = None,
        together: bool = True,
    ) -> None:
        """Time them afresh. `together`: in one child, where they have the same addresses."""

        def sample(each: Try) -> float | None:
            child = self._all[0] if together or not each.child else each.child
            with failures_into(each.point):
                return float(child.sample(example.stored, each.runnable(example.call)))
            return None

        for each in tries:
            each.point.samples = []
        candidates = {
            e: Candidate(e.words, partial(sample, e), e.point.samples) for e in tries if e.is_ok
        }
        measure(list(candidates.values()), budget, candidates.get(baseline))  # type: ignore[arg-type]

    def glance(self, tries: Sequence[Try], example: Example, rival: float) -> None:
        """Time each once, unless even sharing the device cannot explain how slow its check was."""
        hopeless = [
            e
            for e in tries
            if e.is_ok and e.first_seconds > max(1.5 * len(self._all) * rival, _LONG_SECONDS)
        ]
        for each in hopeless:
            each.point.samples = [each.first_seconds]
        others = [each for each in tries if each not in hopeless]
        self.time(others, example, Budget(0, repeats=1), together=False)

    def close(self) -> None:
        self._closing.set()
        for each in self._all:
            each.close()
        wait(self._checks)  # one may just have started a new child, which it now ends
