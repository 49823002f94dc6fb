"""What a sweep found."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd

from lab.analysis.intervals import median_interval
from lab.records.errors import LabError, listed
from lab.records.points import Point, read_points
from lab.records.units import format_seconds
from lab.results.display import Shown
from lab.results.timeline import Timeline

COLUMNS = ("median", "low", "high", "status", "message", "runs", "host", "device")


class Sweep(Shown):
    """`names` are the grid's. Times are seconds; `low` to `high` is the median's 95% interval."""

    def __init__(self, points: Sequence[Point]) -> None:
        self.points = list(points)
        self.names = list(dict.fromkeys(name for point in points for name in point.labels))

    @classmethod
    def from_store(cls, path: Path) -> "Sweep":
        latest = {point.place: point for point in read_points(path)}
        return cls(list(latest.values()))

    @property
    def table(self) -> pd.DataFrame:
        rows = []
        for point in self.points:
            outcome = point.status, point.message, len(point.samples), point.host, point.device
            rows.append([*self._labels(point), *median_interval(point.samples), *outcome])
        return pd.DataFrame(rows, columns=[*self.names, *COLUMNS])

    @property
    def samples(self) -> pd.DataFrame:
        """A row for each timed run."""
        rows = [
            [*self._labels(p), run, seconds]
            for p in self.points
            for run, seconds in enumerate(p.samples)
        ]
        return pd.DataFrame(rows, columns=[*self.names, "run", "seconds"])

    @property
    def best(self) -> pd.Series:
        """The row with the lowest median."""
        timed = self._timed()
        if timed.empty:
            raise LabError("No point of this sweep ran right. See its table's status and message.")
        return timed.loc[timed["median"].idxmin()]

    @property
    def ties(self) -> pd.DataFrame:
        """The best point, and those that cannot be told from it because their intervals meet."""
        timed = self._timed()
        return timed[timed.low <= self.best.high].sort_values("median")

    def timeline(self, **labels: Any) -> Timeline:
        """The median run of the point with these labels."""
        found = [p for p in self.points if labels.items() <= p.labels.items()]
        if len(found) != 1:
            raise LabError(
                f"{len(found)} points match {labels}. Give one of each: {listed(self.names)}."
            )
        if not found[0].trace:
            raise LabError(f"That point has no timeline: {found[0].message or 'it has not ended'}")
        return Timeline(found[0].trace)

    def against(
        self, baseline: "Sweep | str | PathLike[str]", tolerance: float = 0.05
    ) -> pd.DataFrame:
        """The points that became slower: by more than `tolerance`, and with intervals apart."""
        old = baseline if isinstance(baseline, Sweep) else Sweep.from_store(Path(baseline))
        before = {point.place: point for point in old.points}
        matched = [before.get(point.place) for point in self.points]
        if not any(matched):
            raise LabError("The baseline has no point of this sweep. Use one with the same grid.")
        then = pd.DataFrame(
            [median_interval(p.samples if p else []) for p in matched], columns=COLUMNS[:3]
        )
        table = self.table
        table = table.assign(baseline=then["median"], ratio=table["median"] / then["median"])
        slower = table[(table.low > then.high) & (table.ratio > 1 + tolerance)]
        return slower[[*self.names, "median", "baseline", "ratio"]]

    @property
    def headline(self) -> str:
        failed = sum(point.status != "ok" for point in self.points)
        failures = f"; {failed} of {len(self.points)} points failed" if failed else ""
        if self._timed().empty:
            return f"No point has been timed{failures}"
        best, *tied = (
            ", ".join(f"{name}={value}" for name, value in self.points[row].labels.items())
            for row in self.ties.index
        )
        sentence = f"Best: {best} at {format_seconds(self.best['median'])}"
        if tied:
            others = " and ".join(tied) if len(tied) < 3 else f"{len(tied)} more"
            sentence += f"; {others} cannot be told from it"
        return sentence + failures

    def plot(self, x: str | None = None, ax: Any = None) -> Any:
        """Medians with their intervals against `x`, a line for each value of the other names."""
        return self._lines(x, ax, managed=True)

    def heatmap(self, x: str | None = None, y: str | None = None, ax: Any = None) -> Any:
        """Medians over two of the names. Each cell is the best over any others."""
        from lab.charts.sweeps import draw_heatmap

        x = self._axis(x, self.names)
        y = self._axis(y, [name for name in self.names if name != x])
        return draw_heatmap(self.table, x, y, self.headline, ax)

    def figure(self) -> Any:
        return self._lines(None, None, managed=False).figure

    def _lines(self, x: str | None, ax: Any, managed: bool) -> Any:
        from lab.charts.sweeps import draw_lines

        x = self._axis(x, self.names)
        others = [name for name in self.names if name != x]
        return draw_lines(self.table, x, others, self.headline, ax, managed)

    def _axis(self, name: str | None, free: Sequence[str]) -> str:
        if not free or name not in (None, *free):
            raise LabError(f"That chart needs another of the grid's names: {listed(self.names)}.")
        table = self.table
        return name or max(free, key=lambda each: table[each].nunique(dropna=False))

    def _labels(self, point: Point) -> list[Any]:
        return [point.labels.get(name) for name in self.names]

    def _timed(self) -> pd.DataFrame:
        table = self.table
        return table[(table.status == "ok") & (table.runs > 0)]

    def __repr__(self) -> str:
        table = self.table.drop(columns=["host", "device"])
        for column in COLUMNS[:3]:
            table[column] = table[column].map(format_seconds, na_action="ignore")
        return f"{self.headline}\n\n{table.to_string(index=False, na_rep='-', max_colwidth=60)}"
