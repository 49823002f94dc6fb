"""What one run was asked to do, and how far it got if it failed."""

from dataclasses import dataclass, field
from time import perf_counter

from lab.devices.discovery import Devices
from lab.devices.events import Phases, Recording
from lab.devices.pool import PROCESS_POOL, Worker, WorkerPool
from lab.devices.selectors import are_parts_of_one, leaving_cores_for
from lab.engine.lowering import Canaries
from lab.records.boxes import Box, Ranges
from lab.records.errors import LabError
from lab.records.plan import Plan
from lab.records.trace import Chunk
from lab.scheduling.teams import Team


@dataclass(frozen=True)
class RunOptions:
    """How an experiment's run differs from a user's."""

    pool: WorkerPool = field(default=PROCESS_POOL)
    canaries: Canaries | None = None
    is_warm_up: bool = False  # nobody times it, so it pays at once what others would spread out
    part: float | None = None  # of a job's range to run, in pieces spread along it


@dataclass(slots=True)
class Progress:
    """What a failed run has left in the arrays, besides the chunks that ended."""

    touched: list[Chunk] = field(default_factory=list)  # chunks that began and did not end
    steps: tuple[int, int] | None = None  # of a chain: how many ended, how many began


@dataclass(slots=True)
class Request:
    plan: Plan
    options: RunOptions
    devices: Devices
    recording: Recording
    progress: Progress
    is_tuning: bool = False  # a later run will be planned better

    def elapsed(self) -> float:
        return perf_counter() - self.recording.origin

    @property
    def shares(self) -> tuple[float, ...]:
        return self.plan.shares(len(self.devices))

    @property
    def team(self) -> Team:
        """The devices that have a share."""
        return tuple([index for index, share in enumerate(self.shares) if share])

    def written(self) -> tuple[list[tuple[int, int]], list[tuple[int, int]]]:
        """The ranges that are complete, and those that may be partly written."""
        if self.progress.steps:
            ended, begun = self.progress.steps
            return [(0, ended)] * (ended > 0), [(ended, begun)] * (begun > ended)
        return _joined(self.recording.chunks), _joined(self.progress.touched)

    def timeout_message(self) -> str:
        passed = f"passed its timeout of {self.plan.timeout:g} s"
        if not self.recording.total:
            return f"The run {passed} before its kernel was built and read. Raise timeout=."
        if self.progress.steps:
            return f"The chain {passed}. Raise timeout=, or repeat less."
        done = sum(chunk.size for chunk in self.recording.chunks)
        return (
            f"The run {passed} with {done} of {self.recording.total} items done. Raise timeout=, "
            "or use a smaller size."
        )


def _joined(chunks: list[Chunk]) -> list[tuple[int, int]]:
    edges = Ranges.of(Box(chunk.offset, chunk.offset + chunk.size) for chunk in chunks).edges
    return list(zip(edges[::2], edges[1::2], strict=True))


def workers_for(
    devices: Devices, team: Team, plan: Plan, pool: WorkerPool, phases: Phases
) -> dict[int, Worker]:
    """By their index among the devices. Under auto, a CPU beside a GPU gives up a core."""
    chosen = {index: devices[index] for index in team}
    if plan.policy == "auto":
        chosen = {i: leaving_cores_for([*chosen.values()], own) for i, own in chosen.items()}
    shared = (
        devices.physical if plan.context == "auto" and are_parts_of_one(devices.physical) else ()
    )
    if plan.context == "shared":
        shared = Devices(chosen.values()).physical
        if len({each.handle.platform for each in devices}) > 1:
            drivers = " and ".join(dict.fromkeys(each.driver for each in devices))
            raise LabError(
                f"context='shared' needs devices of one platform, but these are {drivers}. "
                "Use context='separate'."
            )
    return {index: pool.worker(device, phases, shared) for index, device in chosen.items()}
