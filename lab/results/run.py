"""Running a job."""

import warnings
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Unpack

from lab.devices.events import Recording
from lab.devices.timestamps import NANOSECOND
from lab.engine.run import left_out, plan_for, run_work
from lab.jobs.work import Chain, Work
from lab.records.errors import RunError
from lab.records.plan import Plan, PlanKeywords, takes_a_plan
from lab.records.trace import Trace
from lab.records.units import counted
from lab.results.oracle import first_run_doubt, needs_checking
from lab.results.timeline import Timeline


class Run(Timeline):
    """A finished run. Its tables are built when first asked for, so they cost the run nothing."""

    def __init__(self, recording: Recording, plan: Plan) -> None:
        self._recording, self._plan = recording, plan

    @cached_property
    def trace(self) -> Trace:
        from lab.devices.tables import trace_of  # it loads pandas

        return trace_of(self._recording, self._plan)

    @cached_property
    def timeline(self) -> Timeline:
        return Timeline(self.trace)

    @property
    def wall(self) -> float:
        """Seconds that the whole call took."""
        return self._recording.ended - self._recording.origin

    @property
    def kernel_seconds(self) -> float:
        """The time in kernels of the device that spent the most in them."""
        busy = Counter[int]()
        for command in self._recording.resolve():
            if command.label.kind in ("kernel", "parent"):
                if not command.end:
                    raise RunError(
                        "The driver gave no valid time for a kernel. Time the whole run."
                    )
                busy[command.label.device] += command.end - command.start
        return max(busy.values(), default=0) * NANOSECOND

    @property
    def plan(self) -> Plan:
        return self._plan

    @property
    def repetitions(self) -> int:
        """How many a chain ran, which `lab.Until` decides. For other work it is 1."""
        return self._recording.repetitions


@takes_a_plan
def run(job: Work, plan: Plan | None = None, **keywords: Unpack[PlanKeywords]) -> Run:
    """Run a job, a chain or a list of jobs, writing its outputs in place.

    It takes a `lab.Plan`, or these keywords, or both, and then the keywords win.

    devices: "all", "pair", "cpu+gpu", "cpu/2", an index, part of a name, or a list.
    policy: "auto", "static", "dynamic", "guided", or f(state) -> items for `state.device`.
    share: the first device's fraction, or one fraction per device. Implies static.
    chunks: how many pieces in all; for a chain, in each step. Alone, it implies dynamic.
    transfer: "auto", "copy", "staged", "pinned" or "zero-copy".
    depth: chunks in flight on each device. 1 is submit, wait, repeat.
    drive: "threads" or "callbacks".
    context: "auto", "separate" or "shared".
    on_kernel: f(chunk), when its kernel has ended. Its download waits for this.
    on_read: f(chunk), when its `rows` outputs are in the host's arrays.
    timeout: seconds.
    how: for a chain, "ahead", "wait", "roundtrip" or "device".
    batch: for how="device", repetitions for each parent kernel.
    queue_size: bytes of the on-device queue.
    """
    checked = plan_for(job, keywords)
    is_due, is_unchanged = needs_checking(job)
    try:
        recording = run_work(job, checked).recording
    except (RunError, KeyboardInterrupt) as error:
        if so_far := vars(error).pop("recording", None):
            _tell_how_far(error, Run(so_far, checked), isinstance(job, Chain))
        raise
    recording.notes += left_out(job, checked, keywords)
    if is_due and isinstance(job, Chain) and (doubt := first_run_doubt(job, checked, is_unchanged)):
        recording.notes.append(doubt)
        warnings.warn(doubt, stacklevel=3)
    return Run(recording, checked)


def _tell_how_far(error: Any, so_far: Run, is_chain: bool) -> None:
    written, partly = error.written, error.partly_written
    if is_chain:
        told = f"Items written: all, by {counted(written[0][1] if written else 0, 'step')}."
        told += "".join(f" The next {end - start} may have written some." for start, end in partly)
    else:
        told = f"Items written: {_spelled(written)}. Perhaps partly written: {_spelled(partly)}."
        told += " Outputs without rows may be incomplete."
    error.timeline, error.args = so_far, (f"{error} {told}".lstrip(),)


def _spelled(ranges: Sequence[tuple[int, int]]) -> str:
    words = [f"{start} to {end}" for start, end in ranges]
    return ", ".join(words if len(words) <= 4 else [*words[:4], "…"]) or "none"
