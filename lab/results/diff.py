"""Two timelines side by side."""

from collections.abc import Sequence
from functools import cached_property
from os import PathLike
from typing import Any

import pandas as pd

from lab.analysis.breakdown import doubts
from lab.analysis.headlines import diff_headline, provenance
from lab.analysis.verdict import Speedup, median_run
from lab.records.errors import LabError
from lab.results.capture import Capture
from lab.results.display import Caption, Shown
from lab.results.speedup import speedup
from lab.results.text import in_time_units, seconds_table
from lab.results.timeline import Timeline, load_timeline


class Diff(Shown):
    """Two typical runs. `speedup` is the verdict on all the runs that they stand for."""

    def __init__(self, before: Timeline, after: Timeline, speedup: Speedup) -> None:
        self.before, self.after, self.speedup = before, after, speedup

    @cached_property
    def table(self) -> pd.DataFrame:
        """Seconds by cause, averaged over the devices that worked. Each column sums to its wall."""
        table = pd.DataFrame({"before": _by_cause(self.before), "after": _by_cause(self.after)})
        table = table.fillna(0.0).loc[lambda rows: rows.any(axis="columns")]
        table["change"] = table.after - table.before
        return table.sort_values("change").rename_axis("cause")

    @property
    def headline(self) -> str:
        return diff_headline(self.before.wall, self.after.wall, self.speedup, self.table.change)

    def plot(self) -> Any:
        """Both Gantt charts on one time axis, over the change per cause. Returns the figure."""
        return self._draw(managed=True)

    def figure(self) -> Any:
        return self._draw(managed=False)

    def _draw(self, managed: bool) -> Any:
        from lab.charts.gantt import draw_diff

        traces = self.before.trace, self.after.trace
        return draw_diff(*traces, self.table.change, self._caption().titles, managed)

    @property
    def notes(self) -> list[str]:
        """Where each timeline comes from, any doubts about it, and what the lab decided in it."""
        before, after = (
            [*(each.text for each in doubts(trace)), provenance(trace), *trace.notes]
            for trace in (self.before.trace, self.after.trace)
        )
        notes = [note for note in before if note in after]
        notes += [f"Before: {note}" for note in before if note not in after]
        notes += [f"After: {note}" for note in after if note not in before]
        return notes

    def _caption(self) -> Caption:
        return Caption(self.headline, self.notes, [in_time_units(self.table).reset_index()])

    def __repr__(self) -> str:
        return f"{self.headline}\n\n{seconds_table(self.table)}"


def diff(before: Any, after: Any) -> Diff:
    """What changed between two runs, timelines or trace files.

    One run says nothing of its noise. For a verdict, give comparisons, or lists of runs.
    """
    sides = [list(map(_timeline, _runs(each))) for each in (before, after)]
    first, second = map(median_run, sides)
    return Diff(first, second, speedup(*sides))


def _runs(given: Any) -> Sequence[object]:
    runs = given.samples[-1] if hasattr(given, "together") else given
    return runs if isinstance(runs, list | tuple) and runs else [runs]


def _timeline(source: object) -> Timeline:
    if isinstance(source, str | PathLike):
        source = load_timeline(source)
    source = source.timeline if isinstance(source, Capture) else source
    if not isinstance(source, Timeline):
        raise LabError(f"diff takes runs, timelines or trace files, not a {type(source).__name__}.")
    return source


def _by_cause(timeline: Timeline) -> pd.Series:
    table = timeline.breakdown()
    working = table[table.unused == 0]
    return working.mean() if len(working) else pd.Series({"host": timeline.wall})
