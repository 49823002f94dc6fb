"""Findings about a program's devices that wait for its host."""

from collections.abc import Iterator

import numpy as np

from lab.analysis.findings.evidence import LONG_GAP_SECONDS, Evidence, Proposal, longest
from lab.analysis.model.graph import Edit
from lab.analysis.periods import Periods
from lab.records.units import format_seconds

_MANY_KERNELS = 16
_OUTLIER = 8  # times the median: such a gap is no cost of a launch
_SPECIFIC = ("roundtrip", "reupload", "build", "setup", "alloc", "fuse", "serialized")


def starved(evidence: Evidence, startup: Periods) -> Iterator[Proposal]:
    gaps = evidence.gaps[evidence.gaps.fed - evidence.gaps.start > LONG_GAP_SECONDS]
    seconds = gaps.fed - gaps.start - startup.shared_with(gaps.start, gaps.fed)
    gaps, seconds = gaps[seconds > LONG_GAP_SECONDS], seconds[seconds > LONG_GAP_SECONDS]
    if gaps.empty:
        return
    idle, marked = Periods.between(gaps.start, gaps.fed), evidence.host_spans("work")
    text = (
        f"No device had anything to do for {format_seconds(seconds.sum())}, in {len(gaps)} gap(s) "
        "in which the host worked."
    )
    marked = marked[idle.shared_with(marked.start, marked.end) > (marked.end - marked.start) / 2]
    if len(marked):
        text += f" The longest marked work in them was {longest(marked)}."
    advice = "Unless that work needs the device's results, do it while the device is still busy."
    after = gaps.assign(place=evidence.commands.place)  # the commands that ended them
    never_waiting = Edit(unblocked=Periods.between(gaps.start, gaps.fed))
    yield Proposal("host", f"{text} {advice}", never_waiting, _SPECIFIC, after)
    advice = "The devices have too little work to hide it, so profile and shorten the host's code."
    yield Proposal("host", f"{text} {advice}", Edit(idle), ("host", *_SPECIFIC), after)


def launch(evidence: Evidence) -> Iterator[Proposal]:
    kernels, gaps = evidence.kernels, evidence.gaps
    if len(kernels) < _MANY_KERNELS:
        return
    idle = gaps.end - gaps.start
    idle = idle.where(gaps.fed - gaps.start <= LONG_GAP_SECONDS, gaps.end - gaps.fed)
    usual = float(idle[kernels.index].median())
    idle = np.minimum(idle, _OUTLIER * usual)
    waits = len(evidence.host_spans("wait")) > len(kernels) / 2
    text = (
        f"{len(kernels)} kernels ran for {format_seconds((kernels.end - kernels.start).median())} "
        f"each, after an idle gap of {format_seconds(usual)} (both are medians). Launch fewer, "
        f"larger kernels{', and do not wait after each' * waits}."
    )
    edit = Edit(Periods.between(gaps.end - idle, gaps.end))
    yield Proposal("launch", text, edit, _SPECIFIC, kernels)
