"""A report's results, each beside its baseline."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from statistics import median
from typing import NamedTuple

from lab.analysis.intervals import Speedup, seems_slower
from lab.records.points import Point
from lab.records.units import format_seconds


class Row(NamedTuple):
    point: Point
    baseline: Point | None = None  # only if both were timed, and in the same way
    is_slower: bool = False
    is_faster: bool = False
    remark: str = ""
    page: str = ""  # the file name of its notebook's HTML

    @property
    def name(self) -> str:
        return name_of(self.point)

    @property
    def status(self) -> str:
        return "slower" if self.is_slower else self.point.status

    @property
    def ratio(self) -> Speedup | None:
        """Its time over the baseline's."""
        return Speedup.of(self.point.samples, self.baseline.samples) if self.baseline else None

    @property
    def message(self) -> str:
        change = ""
        if self.is_slower and self.baseline and (ratio := self.ratio):
            then, now = (format_seconds(median(p.samples)) for p in (self.baseline, self.point))
            change = f"It takes {ratio.ratio:.3g}× the baseline's time: {now}, and was {then}."
        return " ".join(filter(None, [self.point.message, change, self.remark]))

    @property
    def line(self) -> str:
        """The row as one line for a terminal."""
        time = format_seconds(median(self.point.samples)) if self.point.samples else ""
        ratio = f"{self.ratio.ratio:.2f}×" if self.ratio else ""
        return f"{self.status:8}{time:>9}{ratio:>8}  {self.name}  {self.message}".rstrip()


def name_of(point: Point) -> str:
    labels = dict(point.labels)
    result = labels.pop("result", "")
    return ", ".join(filter(None, [str(result), *(f"{k}={v}" for k, v in labels.items())]))


def row_of(measured: Sequence[Point], old: Point | None, tolerance: float, page: str) -> Row:
    """`measured` are one result's measurements, which are pooled. Later ones confirm the first."""
    if failed := next((each for each in measured if each.status != "ok"), None):
        return Row(failed, page=page)
    typical = sorted(measured, key=lambda each: median(each.samples or [0]))[len(measured) // 2]
    point = replace(typical, samples=[seconds for each in measured for seconds in each.samples])
    if not (old and old.samples and point.samples):
        return Row(point, page=page)
    if old.objective != point.objective:
        remark = f"The baseline timed the {old.objective}, so the two cannot be compared."
        return Row(point, remark=remark, page=page)
    is_slower = seems_slower(old.samples, [each.samples for each in measured], tolerance)
    is_faster = seems_slower(point.samples, [old.samples], tolerance)
    ratios = ", ".join(f"{median(each.samples) / median(old.samples):.3g}×" for each in measured)
    remark = f"{'It was slow in every measurement' if is_slower else 'That was not confirmed'}"
    remark = f"{remark} ({ratios})." if len(measured) > 1 else ""
    remark = "It seemed slower at first. " * bool(remark and not is_slower) + remark
    return Row(point, old, is_slower, is_faster, remark, page)


class Verdict(NamedTuple):
    rows: list[Row]
    missing: list[str]  # the baseline's results that this report lacks
    has_baseline: bool

    @property
    def is_unmatched(self) -> bool:
        """A baseline that has nothing in common with the report guards against nothing."""
        has_times = any(row.point.samples for row in self.rows)
        return self.has_baseline and has_times and not any(row.baseline for row in self.rows)

    @property
    def passes(self) -> bool:
        return not self.is_unmatched and all(row.status == "ok" for row in self.rows)

    @property
    def sentences(self) -> list[str]:
        """Each kind of fault has one, so that none hides another."""
        counts, total = Counter(row.status for row in self.rows), len(self.rows)
        slower, failed = counts["slower"], total - counts["ok"] - counts["slower"]
        faults = [
            f"Slower than the baseline: {slower} of {total} result(s)." * bool(slower),
            f"{failed} result(s) failed." * bool(failed),
            "The baseline has no result to compare with these. Use one of the same notebook, with "
            "the same parameters." * self.is_unmatched,
        ]
        compared = ", and none is slower than the baseline" * self.has_baseline
        return list(filter(None, faults)) or [f"All {total} result(s) are right{compared}."]
