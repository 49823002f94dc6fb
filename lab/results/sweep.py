"""What a sweep found."""

from collections import Counter
from collections.abc import Callable, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd

from lab.analysis.standings import contenders, dissenters, effects, in_order, problem_of
from lab.analysis.verdict import MARGIN, Speedup, Timing
from lab.jobs.work import Work
from lab.records.errors import LabError, listed
from lab.records.plan import Plan
from lab.records.points import Point, read_points
from lab.records.units import counted, format_seconds, is_number
from lab.results.display import Caption, Shown
from lab.results.timeline import Timeline

COLUMNS = ("median", "low", "high", "status", "message", "runs", "host", "device")
RATES = {"GFLOP/s": "flops", "GB/s": "bytes"}
OWN_COLUMNS = (*COLUMNS, *RATES, "run", "seconds")  # a grid may not use these names
FAILURES = {"wrong": "gave a wrong answer", "timeout": "took too long", "crashed": "crashed"}

_MOST_LINES, _MOST_ROWS, _BEST_ROWS, _MOST_JOBS_NAMED = 12, 60, 15, 3


class Sweep(Shown):
    """`names` are the grid's. Times are seconds; `low` to `high` is the median's 95% interval.

    make: gives the job and the plan of a point, by its order in the grid.
    """

    def __init__(
        self, points: Sequence[Point], make: Callable[[int], tuple[Work, Plan]] | None = None
    ) -> None:
        self.points, self._make = list(points), make
        self.names = list(dict.fromkeys(name for point in points for name in point.labels))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_make": None}  # it holds the user's arrays and functions

    @classmethod
    def from_store(cls, path: Path) -> "Sweep":
        latest = {point.place: point for point in read_points(path)}
        return cls(in_order(list(latest.values())))

    @property
    def table(self) -> pd.DataFrame:
        rows, others = [], dissenters(self.points)
        for row, point in enumerate(self.points):
            message = point.message
            if row in others:
                other = self._spelled(others[row], self.names)
                message = (
                    f"Its answer differs from that of {other} on equal inputs. It is not ranked."
                )
            outcome = point.status, message, len(point.samples), point.host, point.device
            rows.append([*self._labels(point), *Timing.of(point.samples)[:3], *outcome])
        table = pd.DataFrame(rows, columns=[*self.names, *COLUMNS])
        for column, field in RATES.items():
            counts = pd.Series([getattr(point, field) for point in self.points], dtype=float)
            if counts.notna().any():
                table[column] = counts / table["median"] / 1e9
        return table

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
    def bests(self) -> pd.DataFrame:
        """The row with the lowest median for each job or size. Only like is ranked against like."""
        ranked = self._ranked()
        return ranked.loc[ranked["median"].groupby(self._problems(ranked), sort=False).idxmin()]

    @property
    def best(self) -> pd.Series:
        """The row with the lowest median. A sweep of several jobs or sizes has only `bests`."""
        if (count := len(self.bests)) > 1:
            raise LabError(
                f"This sweep has {count} jobs or sizes, so no one point is the best. "
                ".bests has a row for each."
            )
        return self._quickest()

    @property
    def ties(self) -> pd.DataFrame:
        """The best point, and those that no other point is clearly faster than."""
        return self._tied_with(self._quickest())

    @property
    def effects(self) -> pd.Series:
        """For each name, how many times slower its worst value is than its best, largest first."""
        ranked = self._ranked()
        return effects(ranked[self.names], ranked["median"], self._problems(ranked))

    @property
    def dissent(self) -> str:
        """A sentence, if points with equal inputs gave different answers."""
        count = len(dissenters(self.points))
        return (
            f"{counted(count, 'point')} gave another answer than the rest on equal inputs"
            * bool(count)
        )

    @property
    def failures(self) -> list[str]:
        """Why points failed. Those with one message share a line."""
        rows: dict[tuple[str, str], list[int]] = {}
        for row, point in enumerate(self.points):
            if point.status != "ok":
                rows.setdefault((point.status, point.message), []).append(row)
        return [
            f"{self._spelled(first, self.names)}{f' and {len(more)} more' * bool(more)} "
            f"{FAILURES.get(status, 'failed')}: {message}"
            for (status, message), (first, *more) in rows.items()
        ]

    def job(self, **labels: Any) -> Work:
        """The job of the best point, ready to run; or of the best among those with these labels."""
        return self._made(labels)[0]

    def plan(self, **labels: Any) -> Plan:
        """The plan that goes with that job."""
        return self._made(labels)[1]

    def timeline(self, **labels: Any) -> Timeline:
        """The median run of the point with these labels."""
        found = [p for p in self.points if labels.items() <= p.labels.items()]
        if len(found) != 1:
            raise LabError(
                f"{len(found)} points match {labels}. Give one of each: {listed(self.names)}."
            )
        if failures := Sweep(found).failures:
            raise LabError(failures[0])
        if not found[0].trace:
            raise LabError("That point has no timeline, since it was not timed to its end.")
        return Timeline(found[0].trace())

    def against(
        self, baseline: "Sweep | str | PathLike[str]", tolerance: float = MARGIN
    ) -> pd.DataFrame:
        """The points that became slower: clearly, and by more than `tolerance`."""
        if not (is_number(tolerance) and tolerance >= 0):
            raise LabError(f"tolerance={tolerance!r} must be a fraction, such as 0.05 for 5%.")
        old = (
            baseline
            if isinstance(baseline, Sweep)
            else Sweep.from_store(Path(baseline).expanduser())
        )
        before = {point.place: point for point in old.points}
        matched = [before.get(point.place) for point in self.points]
        if len({p.objective for p in [*self.points, *matched] if p and p.samples}) > 1:
            raise LabError(
                "The baseline has another objective, so its times are of something else."
            )
        if not any(matched):
            raise LabError("The baseline has no point of this sweep. Use one with the same grid.")
        then = [Timing.of(each.samples if each else []) for each in matched]
        is_slower = [
            Speedup.between(before, Timing.of(point.samples), tolerance).is_slower
            for before, point in zip(then, self.points, strict=True)
        ]
        table = self.table.assign(baseline=[each.median for each in then])
        table = table.assign(ratio=table["median"] / table.baseline)
        return table.loc[is_slower, [*self.names, "median", "baseline", "ratio"]]

    @property
    def headline(self) -> str:
        failed = sum(point.status != "ok" for point in self.points)
        remarks = f"; {failed} of {counted(len(self.points), 'point')} failed" if failed else ""
        remarks += f"; {self.dissent}" * bool(self.dissent)
        if (bests := self.bests).empty:
            return f"No point has been timed{remarks}"
        if len(bests) > 1:
            return self._best_of_each(bests) + remarks
        best, *tied = self.ties.index
        sentence = (
            f"Best: {self._spelled(best, self.names)} at {format_seconds(bests['median'].iloc[0])}"
        )
        same = [
            row
            for row in tied
            if Speedup.of(*(self.points[i].samples for i in (row, best))).is_same
        ]
        unknown = [row for row in tied if row not in same]
        for rows, words in (
            (same, f"the same, within {MARGIN:.0%}"),
            (unknown, "not known to be slower"),
        ):
            is_brief = len(rows) < 3 and len(self.names) < 3
            named = " and ".join(self._spelled(row, self.names) for row in rows[:2])
            who = named if is_brief else f"{len(rows)} more"
            sentence += f"; {who} {'is' if len(rows) == 1 else 'are'} {words}" * bool(rows)
        return sentence + remarks

    def plot(self, x: str | None = None, ax: Any = None) -> Any:
        """Medians with their intervals against `x`, a series for each value of the other names."""
        return self._lines(x, ax, managed=True)

    def heatmap(self, x: str | None = None, y: str | None = None, ax: Any = None) -> Any:
        """Medians over two of the names. Each cell is the best over any others."""
        from lab.charts.sweeps import draw_heatmap

        x = self._axis(x, self.names)
        y = self._axis(y, [name for name in self.names if name != x])
        titles = self.headline, f"Medians of {self._timed}; brighter is faster"
        return draw_heatmap(self.table, x, y, titles, ax)

    def plot_effects(self, ax: Any = None) -> Any:
        """Each point's time against each name that varies, with those that matter most first."""
        return self._effects(ax, managed=True)

    def figure(self) -> Any:
        if self._is_crowded:
            return self._effects(None, managed=False).figure
        return self._lines(None, None, managed=False).figure

    def _caption(self) -> Caption:
        table, remarks = self._in_words()
        table = table.drop(columns="message")
        more = len(failures := self.failures) - _BEST_ROWS
        failures[_BEST_ROWS:] = [f"The table's messages give {more} more."] * (more > 0)
        key = self._key(self._is_crowded)
        return Caption(self.headline, [key], [*failures, *remarks, table])

    @property
    def _is_crowded(self) -> bool:
        """Whether it has too many series to tell apart, and so is shown by its effects."""
        x = self._axis(None, self.names)
        others = [name for name in self.names if name != x]
        lines = {self._spelled(row, others) for row in range(len(self.points))}
        return len(lines) > _MOST_LINES and not self.effects.empty

    @property
    def _timed(self) -> str:
        return "kernel time" if any(p.objective == "kernel" for p in self.points) else "wall time"

    def _key(self, is_effects: bool) -> str:
        if is_effects:
            return (
                "A dot is a point, and a larger one is the best with that value. "
                "Beside each name is its worst value's time over its best value's."
            )
        failed = "; × marks a failure" * any(point.status != "ok" for point in self.points)
        return f"Medians of {self._timed}, with their 95% intervals{failed}."

    def _effects(self, ax: Any, managed: bool) -> Any:
        from lab.charts.sweeps import draw_effects

        if (matter := self.effects).empty:
            raise LabError("No two timed points of this sweep can be ranked against each other.")
        ranked = self._ranked()
        best = ranked["median"].groupby(self._problems(ranked)).transform("min")
        labels = pd.DataFrame([self.points[row].labels for row in ranked.index], dtype=object)
        slowdowns, titles = ranked["median"] / best, (self.headline, self._key(is_effects=True))
        return draw_effects(labels, slowdowns, matter, titles, self._timed, ax, managed)

    def _lines(self, x: str | None, ax: Any, managed: bool) -> Any:
        from lab.charts.sweeps import draw_lines

        x = self._axis(x, self.names)
        table, titles = self.table, (self.headline, self._key(is_effects=False))
        others = [name for name in self.names if name != x and table[name].nunique(False) > 1]
        return draw_lines(table, x, others, titles, self._timed, ax, managed)

    def _axis(self, name: str | None, free: Sequence[str]) -> str:
        if not free or name not in (None, *free):
            raise LabError(f"That chart needs another of the grid's names: {listed(self.names)}.")
        table = self.table
        return name or max(free, key=lambda each: table[each].nunique(dropna=False))

    def _labels(self, point: Point) -> list[Any]:
        return [point.labels.get(name) for name in self.names]

    def _spelled(self, row: int, names: Sequence[str]) -> str:
        labels = self.points[row].labels
        return ", ".join(f"{name}={labels[name]}" for name in names if name in labels)

    def _ranked(self) -> pd.DataFrame:
        table = self.table.drop(index=list(dissenters(self.points)))
        return table[(table.status == "ok") & (table.runs > 0)]

    def _problems(self, rows: pd.DataFrame) -> pd.Series:
        return pd.Series([problem_of(self.points[row]) for row in rows.index], rows.index, object)

    def _quickest(self) -> pd.Series:
        if (bests := self.bests).empty:
            raise LabError("No point of this sweep ran right. See its table's status and message.")
        return bests.loc[bests["median"].idxmin()]

    def _tied_with(self, best: pd.Series) -> pd.DataFrame:
        ranked = self._ranked()
        alike = ranked[self._problems(ranked) == problem_of(self.points[best.name])]
        rows = contenders({row: self.points[row].samples for row in alike.index})
        return alike.loc[rows].sort_values("median", kind="stable")

    def _best_of_each(self, bests: pd.DataFrame) -> str:
        matter = self.effects
        tuned = [name for name in self.names if name in matter]
        if not tuned or len(bests) > _MOST_JOBS_NAMED:
            low, high = map(format_seconds, bests["median"].agg(["min", "max"]))
            sentence = f"{len(bests)} jobs or sizes, which at best take from {low} to {high}"
            clear = [row for row, best in bests.iterrows() if len(self._tied_with(best)) == 1]
            winners = Counter(self._spelled(row, tuned) for row in clear if tuned).most_common(2)
            return "; ".join([sentence, *(f"{who} is clearly best for {n}" for who, n in winners)])
        apart, parts = [name for name in self.names if name not in tuned], list[str]()
        for row, best in bests.iterrows():
            job = self._spelled(row, apart) or f"job {len(parts) + 1}"
            ties = len(self._tied_with(best)) - 1
            time = format_seconds(best["median"]) + f" (or {ties} more)" * bool(ties)
            parts.append(f"for {job}: {self._spelled(row, tuned)} at {time}")
        return "Best " + "; ".join(parts)

    def _made(self, labels: dict[str, Any]) -> tuple[Work, Plan]:
        if not self._make:
            raise LabError(
                "A store holds no job. Call lab.sweep again with store=, which reuses its points."
            )
        found = Sweep([p for p in self.points if labels.items() <= p.labels.items()])
        if not found.points:
            raise LabError(f"No point matches {labels}. The names are {listed(self.names)}.")
        if (count := len(found.bests)) > 1:
            raise LabError(
                f"This sweep has {count} jobs or sizes. Say which one you want, by its "
                f"labels among {listed(self.names)}."
            )
        return self._make(found.points[found._quickest().name].order or 0)

    def _in_words(self) -> tuple[pd.DataFrame, list[str]]:
        """The table for a reader, and the sentences that come before it."""
        table, lines = self.table.drop(columns=["host", "device"]), list[str]()
        if len(matter := self.effects) > 1:
            each = ", ".join(f"{name} {factor:.3g}×" for name, factor in matter.items())
            lines.append(f"The worst value of each name over its best: {each}")
        if len(table) > _MOST_ROWS and len(self.bests) == 1:
            table = table.loc[self._ranked().nsmallest(_BEST_ROWS, "median").index]
            lines.append(f"These are the best {len(table)} of the table's {len(self.points)} rows.")
        for column in COLUMNS[:3]:
            table[column] = table[column].map(format_seconds, na_action="ignore")
        for column in RATES.keys() & set(table):
            table[column] = table[column].round(1)
        return table, lines

    def __repr__(self) -> str:
        table, lines = self._in_words()
        text = table.to_string(index=False, na_rep="-", max_colwidth=60)
        return "\n".join([self.headline, *lines, "", text, *self.failures[:_BEST_ROWS]])
