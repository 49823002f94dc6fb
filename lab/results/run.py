"""Running a job."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from lab.devices.recorder import Recorder
from lab.devices.tables import trace_of
from lab.engine.execute import execute, plan_for
from lab.jobs.work import Work
from lab.memory.ranges import Ranges
from lab.records.errors import RunError
from lab.records.plan import Plan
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


def run(job: Work, **plan: Any) -> Run:
    """Run a job, a chain or a list of jobs, writing its outputs in place.

    devices: "all", "pair", "cpu+gpu", "cpu/2", an index, part of a name, or a list.
    policy: "auto", "static", "dynamic", "guided", or f(state) -> items for `state.device`.
    share: the first device's fraction, or one fraction per device. Implies static.
    chunks: how many pieces in all. Alone, it implies dynamic.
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
    checked = plan_for(job, plan)
    try:
        execute(job, checked, recorder)
    except (RunError, KeyboardInterrupt) as error:
        _tell_how_far(error, recorder, Run(recorder, checked))
        raise
    return Run(recorder, checked)


def _tell_how_far(error: BaseException, recorder: Recorder, so_far: Run) -> None:
    written, partly = _joined(recorder.chunks), _joined(recorder.unfinished)
    vars(error).update(timeline=so_far, written=written, partly_written=partly)
    told = f"Items written: {_spelled(written)}. Perhaps partly written: {_spelled(partly)}."
    error.args = (f"{error} {told} Outputs without rows are incomplete.".lstrip(),)


def _joined(chunks: Sequence[Chunk]) -> list[tuple[int, int]]:
    ranges = Ranges()
    for chunk in chunks:
        ranges.add(chunk.offset, chunk.offset + chunk.size)
    return ranges.within(0, max((chunk.offset + chunk.size for chunk in chunks), default=0))


def _spelled(ranges: Sequence[tuple[int, int]]) -> str:
    words = [f"{start} to {end}" for start, end in ranges]
    return ", ".join(words if len(words) <= 4 else [*words[:4], "…"]) or "none"
