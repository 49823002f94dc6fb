"""What `lab.tune` found."""

import html
from collections.abc import Callable, Iterable, Mapping
from os import PathLike
from pathlib import Path

import pandas as pd

from lab.analysis.kernels import shortened
from lab.analysis.verdict import Speedup, Timing
from lab.compiler.source import read_source
from lab.jobs.job import Job
from lab.records.errors import LabError, listed
from lab.records.finding import plain_html
from lab.records.tuningfolder import Attempt, TunedKernel, TuningRecord, read_tuning, write_tuning
from lab.records.units import counted, format_seconds, joined

_DIFF_COLOURS = {"+": "rgba(0, 158, 115, 0.18)", "-": "rgba(213, 94, 0, 0.18)"}


class Tuning:
    """The variants that were tried, and the best of each kernel."""

    def __init__(self, record: TuningRecord, jobs: Mapping[str, Callable[[], Job]] = {}) -> None:
        self.record, self._jobs = record, jobs

    @property
    def table(self) -> pd.DataFrame:
        """A row for each kernel. `before` and `after` are the seconds of all of its launches."""
        rows = [
            (
                each.name,
                *(own[0] if own else float("nan") for own in (each.before, each.after)),
                each.changes,
                each.launches,
                each.replaced,
            )
            for each in self.record.kernels
        ]
        columns = ["name", "before", "after", "changes", "launches", "replaced"]
        return pd.DataFrame(rows, columns=columns)

    @property
    def variants(self) -> pd.DataFrame:
        """A row for each try. `seconds` is of one launch. `error` is the largest relative one."""
        table = pd.DataFrame(self.record.tries, columns=Attempt._fields)
        return table.astype({"seconds": float, "error": float})

    @property
    def speedup(self) -> Speedup:
        """Of the kernels' total time."""
        return speedup_of(self.record.kernels)

    @property
    def end_to_end(self) -> Speedup | None:
        """Of a program's whole run, if a program was run with the variants."""
        return Speedup.of(*self.record.runs) if self.record.runs else None

    @property
    def diff(self) -> str:
        """A patch for the sources. A comment above each kernel says how it must be launched."""
        return self.record.diff

    @property
    def headline(self) -> str:
        kernels = self.record.kernels
        if not (changed := [shortened(each.name) for each in kernels if each.replaced]):
            if not self.record.tries:
                return "No kernel was tuned."
            stay = "the kernels stay" if kernels[1:] else f"{kernels[0].name} stays"
            return f"No variant was shown to be faster, so {stay} the same."
        several = f"With {joined(changed)} tuned, the kernels are"
        subject = several if kernels[1:] else f"{changed[0]} is"
        whole = f" The whole run is {self.end_to_end}." * bool(self.record.runs)
        return f"{subject} {self.speedup}.{whole}"

    def job(self, name: str | None = None) -> Job:
        """A kernel's best variant as a job, or else its original. By default, the first kernel."""
        if not self._jobs:
            raise LabError("This tuning has no data to make a job of. A saved one keeps none.")
        if name is not None and name not in self._jobs:
            raise LabError(f"No kernel {name!r} was tuned. Choose from {listed(self._jobs)}.")
        return self._jobs[name or next(iter(self._jobs))]()

    def save(self, folder: str | PathLike[str]) -> None:
        """Write the variants, for `splitlab apply` and `lab.load`."""
        write_tuning(self.record, Path(folder).expanduser())

    def _details(self) -> list[tuple[str, tuple[str, ...]]]:
        tried, found, others = {each.kernel for each in self.record.tries}, [], []
        for each in self.record.kernels:
            if each.name in tried or each.remarks:
                found.append((_title(each), each.remarks))
            elif each.before:
                others.append(each.before[0])
        if others:
            rest = f"{counted(len(others), 'other kernel')}: {format_seconds(sum(others))}"
            found.append((f"{rest}, which is too little to tune.", ()))
        return found

    def __repr__(self) -> str:
        lines = [self.headline, *self.record.notes]
        for title, remarks in self._details():
            lines += ["", title, *(f"  {each}" for each in remarks)]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        parts = [f"<p><b>{html.escape(self.headline)}</b></p>"]
        parts += [
            f'<p style="white-space: pre-wrap">{html.escape(e)}</p>' for e in self.record.notes
        ]
        for title, remarks in self._details():
            items = "".join(f"<li>{html.escape(each)}</li>" for each in remarks)
            parts.append(f"<p>{html.escape(title)}</p><ul>{items}</ul>")
        return plain_html("".join(parts) + _diff_as_html(self.diff))


def _title(kernel: TunedKernel) -> str:
    launches = f" in {counted(kernel.launches, 'launch')}" * (kernel.launches > 1)
    if not (kernel.before and kernel.after):
        return f"{kernel.name} was not tuned."
    before, after = format_seconds(kernel.before[0]), format_seconds(kernel.after[0])
    if not kernel.replaced:
        return f"{kernel.name}: {before}{launches}, unchanged."
    some = f" for {kernel.replaced} of them" * (kernel.replaced < kernel.launches)
    return f"{kernel.name}: {before}{launches}, and {after} with these changes{some}."


def _diff_as_html(diff: str) -> str:
    def marked(line: str) -> str:
        colour = _DIFF_COLOURS.get(line[:1], "none")
        return f'<span style="display: block; background: {colour}">{html.escape(line)}</span>'

    lines = "".join(marked(each) for each in diff.splitlines() if not each.startswith("\\"))
    return f'<pre style="white-space: pre-wrap; font-family: monospace">{lines}</pre>' * bool(diff)


def exactly(seconds: float) -> Timing:
    """A time with no noise, for what is the same on both sides of a comparison."""
    return Timing(seconds, seconds, seconds, 2**31 - 1)


def total_of(timings: Iterable[Timing]) -> Timing:
    medians, lows, highs, runs = zip(*timings, strict=True)
    return Timing(sum(medians), sum(lows), sum(highs), min(runs))


def speedup_of(kernels: Iterable[TunedKernel]) -> Speedup:
    """A kernel that stays takes the same time before and after, whatever its noise."""
    timed = [
        (e.replaced, Timing(*e.before), Timing(*e.after)) for e in kernels if e.before and e.after
    ]
    if not (changed := [pair for replaced, *pair in timed if replaced]):
        return Speedup(1.0, 1.0, 1.0, 0)
    rest = sum(before.median for replaced, before, _ in timed if not replaced)
    both = zip(*changed, strict=True)
    before, after = (total_of([*own, exactly(rest)]) for own in both)
    return Speedup.between(before, after)


def load_tuning(folder: Path) -> Tuning:
    return Tuning(read_tuning(folder, read_source))
