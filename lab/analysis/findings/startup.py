"""What a program pays once, as it starts, and the set-up that it repeats without need."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from lab.analysis.findings.evidence import Evidence, Proposal, longest, seconds_of
from lab.analysis.loops import repeated_allocations, repeated_setup
from lab.analysis.model.graph import Edit
from lab.analysis.periods import Periods
from lab.records.finding import Finding, Marks
from lab.records.trace import NEW_BUFFER_LIMIT, NEW_BUFFERS
from lab.records.units import format_bytes, format_seconds

_EVERY_RUN_SETS_UP = ("prepare", "plan the next run", "plan the next repetition")


class Startup:
    """`periods` is all of it: imports, contexts, first builds and first launches."""

    def __init__(self, evidence: Evidence, trusts_devices: bool) -> None:
        self._evidence = evidence
        spans = evidence.host_spans("setup", "build", "alloc")
        if evidence.is_program:
            repeats = [
                repeated_setup(evidence.trace.spans),
                repeated_allocations(evidence.trace.spans),
            ]
            self.repeated = spans[spans.index.isin(repeats[0].index)]
            self.reallocated = repeats[1]
            spans = spans.drop(pd.concat(repeats).index)
        elif spans.name.isin(_EVERY_RUN_SETS_UP).all():
            spans = spans[:0]
        self._spans, self.periods = spans, Periods.of(spans)
        if evidence.is_program and trusts_devices:
            self.periods |= self._around_first_uses()

    def finding(self, seconds: float) -> Finding:
        spans, parts = self._spans, []
        builds, others = spans[spans.kind == "build"], spans[spans.kind != "build"]
        if compiling := seconds_of(builds):
            unasked = seconds_of(builds[builds.lane == "driver"])
            text = f"Compiling took {format_seconds(compiling)}, most of all {longest(builds)}."
            text += f" The driver did {format_seconds(unasked)} of it at a first launch." * bool(
                unasked
            )
            parts.append((compiling, text))
        if making := seconds_of(others):
            text = f"Contexts, queues and memory took {format_seconds(making)}"
            parts.append((making, f"{text}, most of all {longest(others)}."))
        if (rest := self.periods.seconds - seconds_of(spans)) > 0:
            marked = self._evidence.host_spans("work")
            marked = marked[self.periods.hold((marked.start + marked.end) / 2)]
            example = longest(marked) if seconds_of(marked) > rest / 2 else "imports"
            text = f"The host's other work before each first launch, such as {example}, took"
            parts.append((rest, f"{text} {format_seconds(rest)}."))
        parts = sorted(
            (part for part in parts if part[0] > self.periods.seconds / 50), reverse=True
        )
        cause = "build" if compiling > self.periods.seconds / 3 else "setup"
        text = " ".join(
            [*(text for _, text in parts), "A process that goes on does not pay this again."]
        )
        return Finding(
            cause,
            seconds,
            text,
            is_paid_once=True,
            marks=Marks(np.empty(0, np.intp), *self.periods),
        )

    def _around_first_uses(self) -> Periods:
        """A program imports and generates code between its builds, and a first launch is slow."""
        evidence, gaps = self._evidence, self._evidence.gaps
        own = self._spans[(self._spans.kind != "alloc") & (self._spans.lane != "driver")]
        has_setup = gaps[Periods.of(own).shared_with(gaps.start, gaps.end) > 0]
        found = Periods.of(has_setup) | Periods.between(0, evidence.commands.queued.min())
        if evidence.trace.is_cell:  # its imports are spans, and it pays for the rest every time
            found = Periods()
        before = gaps.loc[evidence.kernels.index]
        numbers, _ = evidence.kernels.name.factorize()
        by_name = (before.end - before.start).groupby(numbers)
        first = before.groupby(numbers).head(1)
        is_in_loop = by_name.size().to_numpy() > 2
        is_in_loop &= not evidence.trace.is_cell
        starts = np.where(is_in_loop, first.start + by_name.median().to_numpy(), first.fed)
        return found | Periods.between(starts, first.end)


def repeated(evidence: Evidence, startup: Startup) -> Iterator[Proposal]:
    if not evidence.is_program:
        return
    advice = {
        "build": "Programs were built again {} times, most of all {}. Build each once and keep its "
        "kernels, and pass what changes as arguments.",
        "setup": "Contexts or queues were made again {} times, most of all {}. Make them once.",
    }
    gaps = evidence.gaps
    for kind, spans in startup.repeated.groupby("kind"):
        # Freeing the old one, and a new kernel's first launch, fall in the same gap.
        periods = Periods.of(spans)
        own = gaps[periods.shared_with(gaps.start, gaps.end) > (gaps.end - gaps.start) / 4]
        text = advice[kind].format(len(spans), longest(spans))
        yield Proposal(kind, text, Edit(periods | Periods.of(own)), about=spans)
    if len(startup.reallocated):
        yield _reallocated(evidence, startup.reallocated)


def _reallocated(evidence: Evidence, spans: pd.DataFrame) -> Proposal:
    """Drivers put off most of the work until a buffer's first use, so a capture times it."""
    limits = (record.limits.get(NEW_BUFFER_LIMIT, 0) for record in evidence.trace.devices)
    hidden = max(limits) * (spans.bytes / spans.bytes.mean()).fillna(1)
    commands = evidence.commands[evidence.commands.lane != NEW_BUFFERS].sort_values("queued")
    copies = spans.start.isin(evidence.commands.start)  # and the copy is no part of the saving
    skipped = Periods.between(spans.start, spans.end.where(~copies, spans.start + hidden))
    scaled = None
    if evidence.trace.devices[evidence.devices[0]].kind == "cpu":  # its commands meet fresh pages
        launches = commands.queued[commands.kind == "kernel"]
        rounds = np.searchsorted(launches, commands.queued)
        lost = hidden[~copies].groupby(np.searchsorted(launches, spans.start[~copies])).sum()
        busy = (commands.end - commands.start).groupby(rounds).transform("sum")
        scaled = (1 - lost.reindex(rounds, fill_value=0).to_numpy() / busy).clip(lower=0).fillna(1)
    else:
        skipped |= Periods.between(spans.start - hidden, spans.end + hidden)
    size = f", of {format_bytes(int(spans.bytes.mean()))} on average" if spans.bytes.any() else ""
    text = (
        f"The loop allocated {len(spans)} buffers{size}. Allocate them once and use them again, or "
        "take them from a memory pool."
    )
    return Proposal("alloc", text, Edit(skipped, scaled), ("roundtrip", "reupload"), spans)
