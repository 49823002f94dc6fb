"""What each finding is about, so that a view can highlight it."""

from collections.abc import Collection

import numpy as np
import pandas as pd

from lab.analysis.breakdown import CAUSES, intervals
from lab.analysis.findings.evidence import Evidence, Proposal, seconds_of
from lab.analysis.model.rates import MOVES
from lab.analysis.periods import Periods
from lab.records.finding import Marks
from lab.records.trace import DEVICE_KINDS

# For each cause of a plan's finding: the kinds of span, and of idle time, that show it.
_SIGNS = {
    "hook": ("hook",),
    "roundtrip": (*MOVES, "stage"),
    "transfer": (*MOVES, "stage"),
    "no-overlap": (*MOVES, "kernel"),
    "launch": ("launch", "host"),
    "host": ("host",),
    "imbalance": ("imbalance", "unused"),
}


def marks_of_proposal(evidence: Evidence, proposal: Proposal) -> Marks:
    """The spans that it names or would shorten, and the periods that it would take out."""
    edit, commands = proposal.edit, evidence.commands
    rows = [] if edit.scaled is None else edit.scaled.index[edit.scaled != 1]
    is_marked = commands.index.isin(rows)
    if proposal.about is not None and proposal.cause != "host":  # those only follow its gaps
        is_marked |= commands.index.isin(proposal.about.index)
    return Marks(commands.index[is_marked].to_numpy(), *(edit.skipped | edit.unblocked))


def marks_of_causes(evidence: Evidence, causes: Collection[str]) -> Marks:
    """The marks of a change to the plan, which may mend several causes at once."""
    kinds = [kind for cause in causes for kind in _SIGNS.get(cause, ())]
    idle, commands = _idle(evidence, kinds), evidence.commands
    is_marked = commands.kind.isin(kinds)
    if "imbalance" in causes:  # what the idle device was waiting for
        is_marked |= _idle(evidence, ["imbalance"]).shared_with(commands.start, commands.end) > 0
    if "no-gain" in causes:
        is_marked |= commands.device != _most_productive(evidence)
    periods = idle | Periods.of(evidence.host_spans(*kinds))
    return Marks(commands.index[is_marked].to_numpy(), *periods)


def _idle(evidence: Evidence, kinds: Collection[str]) -> Periods:
    codes = [
        code for code, cause in enumerate(CAUSES) if cause in kinds and cause not in DEVICE_KINDS
    ]
    found = Periods()
    for device in range(len(evidence.trace.devices)) if codes else ():
        edges, causes = intervals(evidence.trace, device)
        is_own = np.isin(causes, codes)
        found |= Periods.between(edges[:-1][is_own], edges[1:][is_own])
    return found


def _most_productive(evidence: Evidence) -> int:
    items = pd.DataFrame(evidence.trace.chunks).groupby("device")["size"].sum()
    return max(
        evidence.devices, key=lambda d: items.get(d, 0) / (seconds_of(evidence.on(d)) or np.inf)
    )
