"""The finding that a device's uploads, kernels and downloads took turns.

In n chunks they would take as long as the slowest stage, and 1/n of the others to fill and drain
the pipeline. The link's two directions count as one stage, since each slows the other.
"""

from collections.abc import Iterator
from typing import NamedTuple

from lab.analysis.breakdown import busy_seconds
from lab.analysis.findings.evidence import LEAST_FRACTION, Evidence
from lab.analysis.findings.transfers import MOVES, is_pageable
from lab.records.finding import Finding
from lab.records.units import format_seconds

_USUAL_DUPLEX = 0.55  # on a link that has not been probed
_MOST_CHUNKS = 16
_CHUNK_COST_SECONDS = 10e-6
_SHORTEST_CHUNK_SECONDS = 300e-6  # the host could not queue shorter ones fast enough


class _Stages(NamedTuple):
    """The seconds for which each was busy."""

    upload: float
    kernel: float
    download: float

    def pipelined(self, duplex: float) -> tuple[int, float]:
        """The chunks to cut them into, and the seconds that they then take."""
        lesser, greater = sorted([self.upload, self.download])
        slowest = max(self.kernel, greater + duplex * lesser)
        chunks = min(max(round(slowest / _SHORTEST_CHUNK_SECONDS), 1), _MOST_CHUNKS)
        return chunks, slowest + (sum(self) - slowest) / chunks + (chunks - 1) * _CHUNK_COST_SECONDS


class _Case(NamedTuple):
    saving: float
    chunks: int
    stages: _Stages


def no_overlap(evidence: Evidence) -> Iterator[Finding]:
    cases = {device: case for device in evidence.devices if (case := _case(evidence, device))}
    if not cases:
        return
    for device, case in cases.items():
        if case.saving > LEAST_FRACTION * evidence.trace.wall:  # the link's limit is the next step
            evidence.claim(device, evidence.unclaimed(device, MOVES))
    worst = max(cases, key=lambda device: cases[device].saving)
    up, kernel, down = map(format_seconds, cases[worst].stages)
    fix: dict[str, object] = {"depth": None}
    if evidence.plan.get("policy") in ("static", "dynamic", "guided"):
        fix = {"chunks": cases[worst].chunks * len(evidence.devices), **fix}
    yield Finding(
        "no-overlap",
        evidence.saved({device: case.saving for device, case in cases.items()}),
        f"On {evidence.label(worst)}, uploads, kernels and downloads took turns ({up}, {kernel} "
        f"and {down}). In {cases[worst].chunks} chunks, with a queue for each stage, they would "
        "run at once.",
        evidence.fix(**fix),
    )


def _case(evidence: Evidence, device: int) -> _Case | None:
    # A CPU copies with the cores that compute, and a pageable copy blocks the host.
    if evidence.is_cpu(device) or is_pageable(evidence, device):
        return None
    own = evidence.commands[device]
    made = [chunk for chunk in evidence.trace.chunks if chunk.device == device]
    whole = sum(chunk.once_seconds for chunk in made)  # arrays without rows cannot be overlapped
    up, kernel, down = (busy_seconds(own[own.kind == kind]) for kind in _Stages._fields)
    stages = _Stages(max(up - whole, 0), kernel, down)
    busy = kernel + evidence.seconds(device, *MOVES) - whole
    duplex = evidence.trace.devices[device].limits.get("duplex", _USUAL_DUPLEX)
    chunks, seconds = stages.pipelined(duplex)
    had_its_chance = len(made) >= chunks and evidence.plan.get("depth") != 1
    if had_its_chance or busy <= max(0.9 * sum(stages), seconds):
        return None
    return _Case(busy - seconds, chunks, stages)
