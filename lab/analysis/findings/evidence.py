"""A timeline laid out for diagnosis: each stretch of each device, with its cause."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from lab.analysis.breakdown import CAUSES, covered, intervals
from lab.records.trace import HOST, Trace

LEAST_FRACTION = 0.1  # of a run: a smaller saving is no finding
TO_AUTO = {"policy": "auto", "share": None, "chunks": None}  # the fix that leaves the cut to auto


class Evidence:
    """Findings `claim` stretches in turn, so that no second is blamed twice."""

    def __init__(self, trace: Trace) -> None:
        self.trace, self.plan = trace, trace.plan
        spans = trace.spans[trace.spans.valid]
        self.host = spans[spans.device == HOST]
        self.commands = dict(iter(spans[spans.device != HOST].groupby("device")))
        self.devices = list(self.commands)
        self._intervals = {device: intervals(trace, device) for device in self.devices}
        self._free = {d: np.ones(len(each.causes), bool) for d, each in self._intervals.items()}

    def label(self, device: int) -> str:
        return self.trace.devices[device].label

    def is_cpu(self, device: int) -> bool:
        return self.trace.devices[device].kind == "cpu"

    def fix(self, **keywords: object) -> dict[str, object]:
        """Keywords are of no use for a program that the lab did not run."""
        return keywords if self.plan else {}

    def unclaimed(self, device: int, causes: Iterable[str]) -> pd.DataFrame:
        edges, codes = self._intervals[device]
        chosen = self._free[device] & np.isin(codes, [CAUSES.index(cause) for cause in causes])
        table = pd.DataFrame({"start": edges[:-1], "end": edges[1:]})[chosen]
        return table.assign(seconds=table.end - table.start)

    def seconds(self, device: int, *causes: str) -> float:
        return float(self.unclaimed(device, causes).seconds.sum())

    def claim(self, device: int, intervals: pd.DataFrame) -> float:
        self._free[device][intervals.index] = False
        return float(intervals.seconds.sum())

    def claim_all(self, *causes: str) -> dict[int, float]:
        return {d: self.claim(d, self.unclaimed(d, causes)) for d in self.devices}

    def claim_within(
        self, device: int, causes: Iterable[str], starts: ArrayLike, ends: ArrayLike
    ) -> float:
        found = self.unclaimed(device, causes)
        middles = (found.start + found.seconds / 2).to_numpy()
        return self.claim(device, found[covered(middles, starts, ends)])

    def saved(self, removed: dict[int, float]) -> float:
        """How much sooner the run ends if each device is spared that many seconds."""
        if self.plan and self.plan.get("policy") != "static":  # work flows to whoever gains
            return sum(removed.get(d, 0.0) * share for d, share in self.shares.items())
        return min(removed.get(device, 0.0) + self._slack[device] for device in self.devices)

    @cached_property
    def shares(self) -> dict[int, float]:
        """Of the work-items; equal if the timeline does not count them."""
        items = dict.fromkeys(self.devices, 0)
        for chunk in self.trace.chunks:
            items[chunk.device] = items.get(chunk.device, 0) + chunk.size
        total = sum(items.values())
        return {d: items[d] / total if total else 1 / len(items) for d in self.devices}

    @cached_property
    def _slack(self) -> dict[int, float]:
        imbalance = CAUSES.index("imbalance")
        return {
            device: float(np.diff(edges)[causes == imbalance].sum())
            for device, (edges, causes) in self._intervals.items()
        }
