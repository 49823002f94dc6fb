"""Preparing and timing a sweep's points, in whichever process this is."""

import socket
from collections import Counter
from collections.abc import Callable, Container, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from lab.devices import selectors
from lab.devices.events import Recording
from lab.devices.guard import driver_calls
from lab.devices.threads import as_they_end
from lab.devices.timestamps import NANOSECOND
from lab.engine.run import plan_for, prepare, run_work
from lab.experiments.scratch import warm_run
from lab.experiments.sweeping.checking import Rules, inputs_and_answer
from lab.experiments.sweeping.fingerprint import fingerprint
from lab.experiments.sweeping.grid import Maker, Setting
from lab.experiments.sweeping.subjects import JobsUnderTest, JobUnderTest, name_of_job
from lab.experiments.sweeping.variants import edited, macros_in
from lab.experiments.verifying.verify import verify_under
from lab.jobs.work import Work, at_step, jobs_of
from lab.records.errors import RunError
from lab.records.plan import Plan
from lab.records.points import LazyTrace
from lab.results.run import Run

_USUAL = Rules()
_BUILDERS = 4  # the others can read while one builds


class Bench:
    """Checks and times a sweep's points, by their indices. `begins` is told of each stage."""

    def __init__(self, job: Maker, settings: Sequence[Setting], rules: Rules = _USUAL) -> None:
        self._settings, self._rules = settings, rules
        self.begins: Callable[[str], object] = lambda stage: None
        self._subjects = JobsUnderTest(job, rules)
        self._runs: dict[int, list[tuple[float, Run]]] = {}
        self._builders, self._builds = ThreadPoolExecutor(_BUILDERS), dict[int, Future[None]]()

    def identify(self, index: int) -> dict[str, Any]:
        """The fields of its `Point` that are known before it runs."""
        subject, plan = self._subject(index)
        devices, rules = selectors.devices(plan.devices), self._rules
        parts = [subject.digest, replace(plan, devices=tuple(devices), timeout=None)]
        # A plain point keeps the key that stores know it by.
        if (edits := self._settings[index].edits) or rules[:2] != _USUAL[:2]:
            parts += [dict(edits), rules.objective, rules.tolerance]
        return {
            "key": fingerprint(parts),
            "host": socket.gethostname(),
            "device": " + ".join(dict.fromkeys(device.name for device in devices)),
            "problem": subject.problem,
            "objective": rules.objective,
        }

    def build(self, indices: Sequence[int], known: Container[str]) -> None:
        """Start to build and read the variants whose keys are not known. `check` reports errors.

        A driver builds one program at a time, but meanwhile the lab can read and check another.
        """
        if len({name_of_job(self._settings[index], self._rules) for index in indices}) > 1:
            return  # several jobs may not all fit in memory
        seen = set[str]()
        for index in indices:
            edits = self._settings[index].edits
            macros = macros_in(edits)
            if macros and repr(macros) not in seen and self.identify(index)["key"] not in known:
                seen.add(repr(macros))
                subject, plan = self._subject(index)
                variant = edited(subject.work, self._rules.tuning(edits))
                self._builds[index] = self._builders.submit(_prepare, variant, plan)

    def check(self, index: int) -> dict[str, Any]:
        """Returns the fields of its `Point` that say what it computes."""
        (subject, plan), setting = self._subject(index), self._settings[index]
        # A build beside its first run would mislead `auto` about a CPU's speed.
        needed = list(self._builds) if plan.policy == "auto" else self._builds.keys() & {index}
        list(as_they_end(map(self._builds.pop, needed)))
        _prepare(variant := subject.variant(setting.edits), plan)
        self.begins("first run")  # before verify, which gives an endless kernel more time
        subject.restore(variant, plan)
        self._run(variant, plan)
        self.begins("verify")
        if edits := self._rules.tuning(setting.edits):
            subject.standard(plan).check(edits, plan)
        else:  # no driver outside the plan: a slow CPU would redo each of a GPU's points
            verify_under(subject.work, plan, self._rules.tolerance, sanitize=False, others=())
        counts = subject.counts(setting.edits, plan) if self._rules.objective == "kernel" else {}
        if not setting.for_job or all(job.reference for job in jobs_of(variant)):
            return counts
        subject.restore(variant, plan)
        inputs, answer = inputs_and_answer(variant, plan, self._rules.tolerance)
        return {"inputs": inputs, "answer": answer, **counts}

    def sample(self, index: int) -> float:
        subject, plan = self._subject(index)
        variant = subject.variant(self._settings[index].edits)

        def restore() -> None:
            self.begins("run" if index in self._runs else "first run")
            subject.restore(variant, plan)

        if subject.last_timed != index:  # another point has had the arrays since
            warm_run(variant, plan, restore)
        self.begins("run")
        subject.restore(variant, plan)
        recording, subject.last_timed = self._run(variant, plan), index
        run = Run(recording, plan)
        seconds = _kernel_seconds(recording) if self._rules.objective == "kernel" else run.wall
        self._runs.setdefault(index, []).append((seconds, run))
        return seconds

    def finish(self, index: int) -> LazyTrace:
        if index not in self._runs:
            self.sample(index)
        runs = sorted(self._runs.pop(index), key=lambda pair: pair[0])
        _, median_run = runs[len(runs) // 2]
        self.begins("make")
        return LazyTrace(lambda: median_run.trace)

    def close(self) -> None:
        self._builders.shutdown(cancel_futures=True)
        self._subjects.clear()

    def _run(self, work: Work, plan: Plan) -> Recording:
        recording = run_work(work, plan).recording
        with driver_calls():
            recording.resolve()  # an event may keep its buffers alive
        return recording

    def _subject(self, index: int) -> tuple[JobUnderTest, Plan]:
        self.begins("make")
        subject = self._subjects.of(setting := self._settings[index])
        return subject, plan_under(subject.work, setting, self._rules.objective)


def plan_under(work: Work, setting: Setting, objective: str) -> Plan:
    """A kernel is timed in one launch on one device, unless the plan says otherwise."""
    plan = plan_for(work, setting.plan)
    if objective == "kernel" and not plan.names_devices:
        plan = replace(plan, devices=selectors.best_one(enqueues=False))
    if objective == "kernel" and plan.policy == "auto" and "policy" not in setting.plan:
        is_split = not any(job.kernel.runs_whole for job in jobs_of(work))
        plan = replace(plan, policy="static") if is_split else plan
    return plan


def _prepare(work: Work, plan: Plan) -> None:
    for job in jobs_of(work):
        prepare(at_step(job, 0), plan)


def _kernel_seconds(recording: Recording) -> float:
    """The time in kernels of the device that spent the most in them."""
    busy = Counter[int]()
    for command in recording.resolve():
        if command.label.kind in ("kernel", "parent"):
            if not command.end:
                raise RunError("The driver gave no valid time for a kernel. Use objective='wall'.")
            busy[command.label.device] += command.end - command.start
    return max(busy.values()) * NANOSECOND
