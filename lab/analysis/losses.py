"""Why devices together took longer than the ideal.

Alone, device i takes Tᵢ, so ideal = 1 / Σ(1/Tᵢ). Together it does a fraction fᵢ of the work,
which at its own pace would take fᵢTᵢ. With weights wᵢ = ideal / Tᵢ, which sum to 1,

    together − ideal = Σ wᵢ · (together − fᵢTᵢ).

Both times on the right have a breakdown by cause, so the difference has one too, and it is exact.
A second lost on a fast device weighs more than one lost on a slow device.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from lab.analysis.breakdown import breakdown
from lab.records.trace import Chunk, Trace
from lab.scheduling.costs import Profile

_TRANSFERS = ["stage", "upload", "download"]


def ideal_seconds(alone: Sequence[Trace]) -> float:
    return 1 / sum(1 / trace.wall for trace in alone)


def work_fractions(alone: Sequence[Trace], together: Trace) -> NDArray[np.float64]:
    """Each device's part of the work, weighing items by what they cost a device alone."""
    slowest, work = max(alone, key=lambda trace: trace.wall), np.zeros(len(together.devices))
    timed, done = (pd.DataFrame(t.chunks, columns=Chunk._fields) for t in (slowest, together))
    for job, chunks in done.groupby("job"):
        last = timed[(timed.job == job) & (timed.repetition == timed.repetition.max())]
        last = last.sort_values("offset")
        seconds, total = last.seconds.clip(lower=1e-9), last["size"].sum()
        profile = Profile.of(last["size"], seconds)
        for (device, *piece), count in chunks.groupby(["device", "offset", "size"]).size().items():
            work[device] += profile.work_in(piece[0], piece[1], total) * seconds.sum() * count
    return work / float(work.sum())


class Losses(NamedTuple):
    """Seconds that sum to together − ideal. A gain is negative.

    contention: by the label of the device that was slowed. It is not among the `causes`.
    """

    causes: pd.Series
    contention: pd.Series

    @property
    def table(self) -> pd.Series:
        """All of them, largest first."""
        total = pd.concat([self.causes, self.contention.rename("contention ({})".format)])
        return total[total != 0].sort_values(ascending=False).rename("seconds").rename_axis("cause")


def losses_of(alone: Sequence[Trace], together: Trace) -> Losses:
    ideal = ideal_seconds(alone)
    fractions = work_fractions(alone, together)
    rows, contention = [], {}
    for (device, beside), solo in zip(breakdown(together).iterrows(), alone, strict=True):
        excess = beside - fractions[device] * breakdown(solo).iloc[0]
        # Transfers cost more for two reasons: each byte is slower, or more of them are exposed.
        pace, solo_pace = _seconds_per_byte(together, device), _seconds_per_byte(solo, 0)
        slower = beside[_TRANSFERS].sum() * (1 - solo_pace / pace) if pace and solo_pace else 0.0
        row = excess.drop([*_TRANSFERS, "kernel"])
        row["transfer"] = excess[_TRANSFERS].sum() - slower
        contention[together.devices[device].label] = (excess["kernel"] + slower) * ideal / solo.wall
        rows.append(row * ideal / solo.wall)
    return Losses(pd.DataFrame(rows).sum(), pd.Series(contention))


def _seconds_per_byte(trace: Trace, device: int) -> float:
    spans = trace.spans
    moves = spans[(spans.device == device) & spans.kind.isin(_TRANSFERS) & spans.valid]
    return float((moves.end - moves.start).sum() / moves.bytes.sum()) if len(moves) else 0.0
