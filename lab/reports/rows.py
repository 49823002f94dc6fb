"""A report's results, each beside its baseline.

The runs of one measurement share a process and a minute, so they agree better than two measurements
of the same code do. One slow measurement is therefore only a suspicion. The notebook is then run
again, and the verdict is on all its measurements, with room for how much those differ.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from statistics import median
from typing import NamedTuple

from lab.analysis.verdict import FEWEST_RUNS, Speedup, Timing
from lab.records.points import Point
from lab.records.units import counted, format_seconds
from lab.results.sweep import FAILURES

MEASUREMENTS = 3  # of a result that seems slower
_NOISE_OF_ONE_RUN = 1.07  # either way
_MOST_DRIFT = 1.25  # so that noise cannot excuse any slowdown at all
_NIGHTS, _MOST_NIGHTLY_DRIFT = 10, 1.15  # a night that was slower still had other code


class Row(NamedTuple):
    """baseline: the result of that name in the baseline, if it was timed.
    speedup: the verdict against that, if both were timed in the same way.
    """

    point: Point
    baseline: Point | None = None
    speedup: Speedup | None = None
    remark: str = ""
    page: str = ""  # the file name of its notebook's HTML
    seems_slower: bool = False  # every measurement is beyond the tolerance, clearly or not
    timings: tuple[Timing, Timing] | None = None  # the baseline's and its own, as judged

    @property
    def name(self) -> str:
        return name_of(self.point)

    @property
    def timed(self) -> str:
        """What its samples are the seconds of: "wall time" or "kernel time"."""
        return f"{self.point.objective} time" * bool(self.point.samples)

    @property
    def headline(self) -> str:
        """What became of a result that changed or failed."""
        if self.speedup:
            return f"{self.name} is {self.speedup.than('the baseline')}, in {self.timed}."
        return f"{self.name} {FAILURES.get(self.status, 'failed')}."

    @property
    def change(self) -> str:
        if not self.timings:
            return ""
        then, now = (format_seconds(each.median) for each in self.timings)
        return f"Its {self.timed} is {now} and was {then}, which is {self.speedup}."

    @property
    def is_slower(self) -> bool:
        return bool(self.speedup and self.speedup.is_slower)

    @property
    def is_faster(self) -> bool:
        return bool(self.speedup and self.speedup.is_faster)

    @property
    def status(self) -> str:
        if self.point.status == "ok" and self.baseline and not self.speedup:
            return "error"
        return "slower" if self.is_slower else self.point.status

    @property
    def ratios(self) -> tuple[float, float, float] | None:
        """Its time over the baseline's, and the ends of that ratio's interval."""
        if not self.speedup:
            return None
        ratio, low, high, *_ = self.speedup
        return 1 / ratio, 1 / high, 1 / low

    @property
    def message(self) -> str:
        parts = self.point.message, self.change * self.seems_slower, self.remark
        return " ".join(filter(None, parts))

    @property
    def line(self) -> str:
        """The row as one line for a terminal."""
        time = format_seconds(median(self.point.samples)) if self.point.samples else ""
        ratio = f"{format_ratio(self.ratios[0])}×" if self.ratios else ""
        figures = f"{time:>9} {self.timed:11}{ratio:>8}"
        return f"{self.status:8}{figures}  {self.name}  {self.message}".rstrip()


def format_ratio(ratio: float) -> str:
    """A large change gets the digits that a verdict's words give it."""
    return f"{ratio:.2g}" if ratio < 0.1 else f"{ratio:.{1 + (ratio < 1.5)}f}"


def name_of(point: Point) -> str:
    labels = dict(point.labels)
    result = labels.pop("result", "")
    return ", ".join(filter(None, [str(result), *(f"{k}={v}" for k, v in labels.items())]))


def row_of(
    measured: Sequence[Point],
    old: Point | None,
    tolerance: float,
    page: str,
    nights: Sequence[Point] = (),
) -> Row:
    """`measured` are one result's measurements, which are pooled. Later ones confirm the first.

    nights: that result in earlier reports, oldest first.
    """
    old = old if old and old.samples else None
    if failed := next((each for each in measured if each.status != "ok"), None):
        return Row(failed, old, page=page)
    typical = sorted(measured, key=lambda each: median(each.samples or [0]))[len(measured) // 2]
    point = replace(typical, samples=[seconds for each in measured for seconds in each.samples])
    if not old:
        return Row(point, page=page)
    if old.objective != point.objective or not all(each.samples for each in measured):
        remark = (
            f"The baseline timed the {old.objective} and this did not, so they cannot be compared."
        )
        return Row(point, old, None, remark, page)
    ratios = [median(each.samples) / max(median(old.samples), 1e-9) for each in measured]
    spelled = ", ".join(f"{format_ratio(each)}×" for each in ratios)
    remark = f"Its measurements took {spelled} the baseline's time." * (len(measured) > 1)
    now = _across(sorted(_timing(each.samples) for each in measured), point.samples)
    then = _over_nights(old, nights)
    speedup = Speedup.between(then, now, tolerance)
    seems_slower = speedup.is_slower or min(ratios) > 1 + tolerance
    return Row(point, old, speedup, remark, page, seems_slower, (then, now))


def _timing(samples: Sequence[float]) -> Timing:
    """A result that is a single run must still be guarded, so it is given a usual noise."""
    own = Timing.of(samples)
    if own.runs < FEWEST_RUNS:
        return Timing(own.median, own.low / _NOISE_OF_ONE_RUN, own.high * _NOISE_OF_ONE_RUN, 6)
    return own


def _over_nights(old: Point, nights: Sequence[Point]) -> Timing:
    """The baseline, with room for what the same code took in the reports that led up to it."""
    own = _timing(old.samples)
    last = max((i for i, each in enumerate(nights) if each.samples == old.samples), default=0)
    usual = (median(each.samples) for each in nights[:last][-_NIGHTS:] if each.samples)
    near = [each for each in usual if each <= _MOST_NIGHTLY_DRIFT * own.median]
    return own._replace(high=max([own.high, *near]))


def _across(timings: Sequence[Timing], pooled: Sequence[float]) -> Timing:
    """The baseline may have been as lucky as the fastest of these is, against the next."""
    if len(timings) == 1:
        return timings[0]
    drift = min(timings[1].median / max(timings[0].median, 1e-9), _MOST_DRIFT)
    lows, highs = zip(*(each.bounds for each in timings), strict=True)
    runs = sum(each.runs for each in timings)
    return Timing(median(pooled), min(lows) / drift, max(highs) * drift, runs)


def urgency(row: Row) -> tuple[bool, bool, float]:
    """Slowdowns come first, the largest at the top, and then failures and gains."""
    ratio = row.ratios[0] if row.ratios and row.is_slower else 0
    return row.status == "ok", not (row.is_slower or row.is_faster), -ratio


class Verdict(NamedTuple):
    """It counts what was compared, and fails if something that should have been was not."""

    rows: list[Row]
    missing: list[str]  # the baseline's results that this report lacks
    has_baseline: bool
    is_finished: bool = True

    @property
    def word(self) -> str:
        return "Passed" if self.passes else "Failed" if self.is_finished else "Unfinished"

    @property
    def passes(self) -> bool:
        return not self.gaps and all(row.status == "ok" for row in self.rows)

    @property
    def gaps(self) -> list[str]:
        """A sentence for each way in which it did not check what it should have."""
        if not self.is_finished:
            return ["This report is still being made, or was stopped before its end."]
        found = []
        if self.missing:
            lacking = f"{counted(len(self.missing), 'result')} of the baseline"
            found.append(f"This report lacks {lacking}: {'; '.join(self.missing)}.")
        if self.has_baseline and not any(row.baseline for row in self.rows):
            found.append(
                "Nothing was compared with the baseline. The notebook must call lab.keep, with "
                "the same names and parameters as for the baseline."
            )
        return found

    @property
    def sentences(self) -> list[str]:
        """The first is the headline. Each kind of fault has one, so that none hides another."""
        ranked = sorted(self.rows, key=urgency)
        worst = (
            next((row.headline for row in ranked if row.status in kind), "")
            for kind in (["slower"], [*FAILURES, "error"])
        )
        counts, total = Counter(row.status for row in self.rows), len(self.rows)
        slower, failed = counts["slower"], total - counts["ok"] - counts["slower"]
        faults = [
            *worst,
            f"Slower than the baseline: {slower} of {counted(total, 'result')}." * bool(slower),
            f"{counted(failed, 'result')} failed." * bool(failed),
            *self.gaps,
        ]
        if any(faults):
            return list(filter(None, faults))
        timed = [row for row in self.rows if row.point.samples]
        if not timed:
            return ["The notebook ran without an error, but timed nothing with lab.keep."]
        if not self.has_baseline:
            return [f"{counted(len(timed), 'result')} ran without an error. There is no baseline."]
        compared = [row.speedup for row in timed if row.speedup]
        outcomes = {
            "faster": sum(each.is_faster for each in compared),
            "the same": sum(each.is_same for each in compared),
            "too noisy to say": sum(each.is_unknown for each in compared),
        }
        part = f"{len(compared)} of {counted(len(timed), 'result')}"
        told = ", ".join(f"{count} {words}" for words, count in outcomes.items() if count)
        return [f"Compared with the baseline: {part} ({told})."]
