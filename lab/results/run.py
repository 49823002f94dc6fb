"""Running a job."""

from collections.abc import Sequence
from functools import cached_property
from typing import Unpack

from lab.devices.recorder import Recorder
from lab.devices.tables import trace_of
from lab.engine.execute import execute, plan_for
from lab.jobs.work import Work
from lab.memory.ranges import Ranges
from lab.records.errors import RunError
from lab.records.plan import Plan, PlanKeywords, takes_a_plan
from lab.records.trace import Chunk, Trace
from lab.results.timeline import Timeline


class Run(Timeline):
    """A finished run. Its tables are built when first asked for, so they cost the run nothing."""

    def __init__(self, recorder: Recorder, plan: Plan) -> None:
        self._recorder, self._plan = recorder, plan

    @cached_property
    def trace(self) -> Trace:
        return trace_of(self._recorder, self._plan)

    @cached_property
    def timeline(self) -> Timeline:
        return Timeline(self.trace)

    @property
    def wall(self) -> float:
        """Seconds that the whole call took."""
        return self._recorder.ended - self._recorder.origin

    @property
    def plan(self) -> Plan:
        return self._plan

    @property
    def repetitions(self) -> int:
        """How many a chain ran, which `lab.Until` decides. For other work it is 1."""
        return self._recorder.repetitions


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
    recorder = Recorder()
    checked = plan_for(job, keywords)
    try:
        execute(job, checked, recorder)
    except (RunError, KeyboardInterrupt) as error:
        _tell_how_far(error, recorder, Run(recorder, checked))
        raise
    return Run(recorder, checked)


def _tell_how_far(error: BaseException, recorder: Recorder, so_far: Run) -> None:
    if recorder.steps:
        ended, begun = recorder.steps
        written, partly = [(0, ended)] * (ended > 0), [(ended, begun)] * (begun > ended)
        told = f"Items written: all, by the first {ended} step(s)."
        told += f" The next {begun - ended} may have written some." * len(partly)
    else:
        written, partly = _joined(recorder.chunks), _joined(recorder.touched)
        told = f"Items written: {_spelled(written)}. Perhaps partly written: {_spelled(partly)}."
        told += " Outputs without rows may be incomplete."
    vars(error).update(timeline=so_far, written=written, partly_written=partly)
    error.args = (f"{error} {told}".lstrip(),)


def _joined(chunks: Sequence[Chunk]) -> list[tuple[int, int]]:
    ranges = Ranges()
    for chunk in chunks:
        ranges.add(chunk.offset, chunk.offset + chunk.size)
    return list(zip(ranges.edges[::2], ranges.edges[1::2], strict=True))


def _spelled(ranges: Sequence[tuple[int, int]]) -> str:
    words = [f"{start} to {end}" for start, end in ranges]
    return ", ".join(words if len(words) <= 4 else [*words[:4], "…"]) or "none"
