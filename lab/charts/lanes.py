"""A timeline laid out in lanes, once, so that drawing any part of it costs the same at any size."""

from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from lab.analysis.breakdown import CAUSES, doubts, intervals
from lab.analysis.headlines import provenance, run_headline
from lab.analysis.model.graph import Graph
from lab.records.trace import DEVICE_KINDS, HOST, REMARK_KINDS, Trace

Times = NDArray[np.float64]

MOST_BARS = 400  # in view in a lane; more are drawn as the busy fraction of each pixel
_MOST_QUEUES = 10


class Bars:
    """The spans of one kind in one lane, in order of start."""

    def __init__(self, kind: str, table: pd.DataFrame) -> None:
        self.kind, self.table = kind, table
        self.starts, self.ends = table.start.to_numpy(), table.end.to_numpy()
        self._reached = np.maximum.accumulate(self.ends)
        self._instants = [
            (each, np.append(0, each.cumsum())) for each in (self.starts, np.sort(self.ends))
        ]

    def within(self, left: float, right: float) -> slice:
        return slice(
            np.searchsorted(self._reached, left), np.searchsorted(self.starts, right, "right")
        )

    def joined(self, left: float, right: float, pixels: int) -> tuple[Times, Times]:
        """The starts and ends of those in view. Too many to draw are joined, to the pixel."""
        shown = self.within(left, right)
        if shown.stop - shown.start <= MOST_BARS:
            return self.starts[shown].clip(left, right), self.ends[shown].clip(left, right)
        edges = np.linspace(left, right, pixels + 1)
        turns = edges[
            np.flatnonzero(np.diff(self.busy_fractions(edges) > 0.2, prepend=0, append=0))
        ]
        return turns[::2], turns[1::2]

    def busy_fractions(self, edges: Times) -> Times:
        """Between each pair of edges. Bars thinner than a pixel would show false gaps."""
        since = []
        for instants, sums in self._instants:
            count = np.searchsorted(instants, edges)
            since.append(count * edges - sums[count])
        return np.asarray(np.diff(since[0] - since[1]) / np.diff(edges)).clip(0, 1)


class Lane(NamedTuple):
    label: str
    device: int
    kinds: list[Bars]
    has_commands: bool
    critical: Bars | None  # its stretches of the critical path
    group: tuple[str, str] = ("", "")  # the column and the value that its commands have in common

    def commands_among(self, spans: pd.DataFrame) -> pd.DataFrame:
        column, value = self.group
        return spans[(spans.device == self.device) & (spans[column] == value)]

    def is_dense(self, left: float, right: float) -> bool:
        shown = (bars.within(left, right) for bars in self.kinds)
        return bool(sum(each.stop - each.start for each in shown) > MOST_BARS)


class Layout(NamedTuple):
    title: str
    notes: list[str]
    lanes: list[Lane]

    @property
    def subtitle(self) -> str:
        return " · ".join(self.notes)

    @property
    def has_path(self) -> bool:
        return any(lane.critical for lane in self.lanes)

    @property
    def kinds(self) -> list[str]:
        present = {bars.kind for lane in self.lanes for bars in lane.kinds}
        return [kind for kind in (*CAUSES, *REMARK_KINDS) if kind in present]


_layouts: WeakKeyDictionary[Trace, Layout] = WeakKeyDictionary()


def layout(trace: Trace) -> Layout:
    if trace not in _layouts:
        doubted = doubts(trace)
        notes = [*(each.text for each in doubted), provenance(trace), *trace.notes]
        lanes = _lanes(trace, has_path=not any(each.is_fatal for each in doubted))
        _layouts[trace] = Layout(run_headline(trace), notes, lanes)
    return _layouts[trace]


def _lanes(trace: Trace, has_path: bool) -> list[Lane]:
    path = Graph(trace).critical_path() if has_path else pd.DataFrame(columns=["span"])
    spans = trace.spans[trace.spans.valid]
    host = spans[spans.device == HOST]
    lanes = [_lane("host", HOST, host[~host.kind.isin(REMARK_KINDS)], False, path[path.span < 0])]
    for kind in REMARK_KINDS:
        if len(bars := host[host.kind == kind]):
            lanes.append(_lane(f"host {kind}", HOST, bars, False))
    for device, record in enumerate(trace.devices):
        own = spans[spans.device == device]
        # Captured code has a lane for each of its queues, unless it has one or too many.
        column = "lane" if 1 < own.lane.nunique() <= _MOST_QUEUES else "kind"
        groups: dict[Any, Any] = dict(iter(own.groupby(column)))
        for name in sorted(groups, key=lambda name: (*DEVICE_KINDS, name).index(name)):
            on_path = path[path.span.isin(groups[name].index)]
            lane = _lane(f"{record.label} {name}", device, groups[name], True, on_path)
            lanes.append(lane._replace(group=(column, name)))
        edges, causes = intervals(trace, device)
        kinds = pd.Categorical.from_codes(causes, CAUSES)
        idle = pd.DataFrame({"kind": kinds, "name": kinds, "start": edges[:-1], "end": edges[1:]})
        idle = idle[~idle.kind.isin(DEVICE_KINDS)]
        lanes.append(_lane(f"{record.label} idle", device, idle, False))
    return lanes


def _lane(label: str, device: int, spans: pd.DataFrame, has_commands: bool, path: Any = ()) -> Lane:
    kinds = [Bars(*each) for each in spans.groupby("kind", sort=False, observed=True)]
    return Lane(label, device, kinds, has_commands, Bars("critical", path) if len(path) else None)
