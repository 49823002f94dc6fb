"""Preparing and timing a sweep's points, in whichever process this is."""

import socket
from collections.abc import Callable, Sequence
from dataclasses import replace
from threading import Event
from typing import Any

from lab.devices import selectors
from lab.devices.recorder import Recorder
from lab.engine.execute import execute, plan_for, prepare
from lab.experiments.scratch import Scratch
from lab.experiments.sweeping.fingerprint import fingerprint
from lab.experiments.sweeping.grid import Maker, Setting
from lab.experiments.verifying.mismatch import Tolerance
from lab.experiments.verifying.verify import verify_under
from lab.experiments.warmup import warm_run
from lab.jobs.work import Work, at_step, jobs_of
from lab.records.plan import Plan
from lab.records.trace import Trace
from lab.results.run import Run


class Bench:
    """Its methods take a point's index. `begins` is told of each stage, for a watchdog."""

    def __init__(self, job: Maker, settings: Sequence[Setting], stop: Event | None = None) -> None:
        self._job, self._settings, self._stop = job, settings, stop
        self.begins: Callable[[str], object] = lambda stage: None
        self._made: dict[str, tuple[Work, Scratch, str]] = {}
        self._runs: dict[int, list[Run]] = {}

    def identify(self, index: int) -> tuple[str, str, str]:
        """Its key, and the host and devices that will measure it."""
        _, _, data, plan = self._subject(index)
        devices = selectors.devices(plan.devices)
        key = fingerprint([data, replace(plan, devices=tuple(devices), timeout=None)])
        return key, socket.gethostname(), " + ".join(dict.fromkeys(d.name for d in devices))

    def check(self, index: int) -> None:
        work, scratch, _, plan = self._subject(index)
        for job in jobs_of(work):
            prepare(at_step(job, 0), plan)
        self.begins("first run")  # before verify, which gives an endless kernel more time
        self._run(scratch, plan)
        self.begins("verify")
        # No driver outside the plan: a slow CPU would redo each of a GPU's points.
        verify_under(work, plan, Tolerance(), sanitize=False, others=())

    def sample(self, index: int) -> float:
        _, scratch, _, plan = self._subject(index)

        def restore() -> None:
            self.begins("run" if index in self._runs else "first run")
            scratch.restore()

        warm_run(scratch.work, plan, restore, self._stop)  # another point has had the arrays since
        self.begins("run")
        run = self._run(scratch, plan)
        self._runs.setdefault(index, []).append(run)
        return run.wall

    def finish(self, index: int) -> Trace:
        if index not in self._runs:
            self.sample(index)
        runs = sorted(self._runs.pop(index), key=lambda run: run.wall)
        self.begins("make")
        return runs[len(runs) // 2].trace

    def close(self) -> None:
        self._made.clear()

    def _run(self, scratch: Scratch, plan: Plan) -> Run:
        scratch.restore()
        recorder = Recorder(self._stop)
        execute(scratch.work, plan, recorder)
        return Run(recorder, plan)

    def _subject(self, index: int) -> tuple[Work, Scratch, str, Plan]:
        labels, plan, for_job = self._settings[index]
        name = repr([labels[each] for each in for_job])
        self.begins("make")
        if name not in self._made:
            work: Any = self._job(**for_job) if callable(self._job) else self._job
            self._made[name] = work, Scratch(work), fingerprint(work)
        return *self._made[name], plan_for(self._made[name][0], plan)
