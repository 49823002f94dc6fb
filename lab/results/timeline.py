"""Timelines: what every run leaves, and what every chart and analysis starts from.

Each analysis is imported at its first use, so that a script which only runs a job loads no pandas.
"""

from __future__ import annotations

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from lab.records.errors import LabError, listed
from lab.records.files import RECORDINGS
from lab.records.trace import Chunk, DeviceRecord, Trace
from lab.results.display import Caption, Shown

if TYPE_CHECKING:
    import pandas as pd

    from lab.records.finding import Findings


class Timeline(Shown):
    """Every command and host phase of a run, on the host's clock."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace

    @property
    def trace(self) -> Trace:
        """The plain record behind it."""
        return self._trace

    @property
    def wall(self) -> float:
        """Seconds from start to end."""
        return self.trace.wall

    @property
    def spans(self) -> pd.DataFrame:
        """A row for each command and host phase. Device -1 is the host."""
        return self.trace.spans.copy()

    @property
    def waits(self) -> pd.DataFrame:
        """A row for each time that a command, `span`, waited for another, `after`.

        Both are rows of `spans`. `via` is "queue" for the command before it on an in-order queue,
        "event" for one in its wait list, and "host" if the host waited and then enqueued it.
        """
        return self.trace.waits.copy()

    @property
    def chunks(self) -> pd.DataFrame:
        """A row for each chunk: its device, offset, size, and the seconds that it cost there."""
        import pandas as pd

        table = pd.DataFrame(list(self.trace.chunks), columns=Chunk._fields)
        return table.set_index("number").rename_axis("chunk")

    @property
    def kernels(self) -> pd.DataFrame:
        """A row for each kernel, largest total first. Times are seconds.

        `share` is its part of all the kernels' time. If it was launched in several sizes, those
        that took the most time are given.
        """
        from lab.analysis.kernels import kernel_table

        return kernel_table(self.trace)

    @property
    def critical_path(self) -> pd.DataFrame:
        """What the run was waiting for, from its start to its end, with no gap.

        `span` is a row of `spans`, or -1 while the host itself was what held the run up.
        """
        from lab.analysis.model.graph import Graph

        return Graph(self.trace).critical_path()

    @property
    def devices(self) -> tuple[DeviceRecord, ...]:
        """Each device's name, driver, clock error in seconds, and the route of each array."""
        return self.trace.devices

    @property
    def machine(self) -> Mapping[str, Any]:
        return self.trace.machine

    @property
    def plan(self) -> Any:
        """The keywords of the run."""
        return self.trace.plan

    @property
    def notes(self) -> tuple[str, ...]:
        """What the lab decided for itself."""
        return self.trace.notes

    @property
    def overlap(self) -> float:
        """Seconds during which two or more devices were busy at once."""
        from lab.analysis.breakdown import overlap

        return overlap(self.trace)

    @property
    def concurrency(self) -> float:
        """How many kernels ran at once, on average, while any did."""
        from lab.analysis.breakdown import concurrency

        return concurrency(self.trace)

    def between(self, start: float | None = None, end: float | None = None) -> Timeline:
        """The part between two instants, in seconds. Spans that cross them are cut short."""
        from lab.analysis.periods import between

        return Timeline(between(self.trace, start, end))

    def within(self, name: str) -> Timeline:
        """The part marked by `lab.span(name)`, with the commands that were enqueued in it.

        If several spans have that name, they are put end to end.
        """
        from lab.analysis.periods import within

        return Timeline(within(self.trace, name))

    def breakdown(self) -> pd.DataFrame:
        """Seconds by cause, a row per device. Each row sums to the wall time."""
        from lab.analysis.breakdown import breakdown

        return breakdown(self.trace)

    def explain(self) -> Findings:
        """What cost time, largest first, with what a change would save. Start-up comes last."""
        from lab.analysis.findings.explain import explain

        return explain(self.trace)

    def job(self, *_: object, **__: object) -> NoReturn:
        """A timeline has no data to make a job of, so this only says how to get one."""
        raise LabError(
            "A timeline keeps no launch's data. For jobs, start the cell with `%%lab name --jobs`, "
            "or capture with jobs=True."
        )

    def save(self, path: str | PathLike[str]) -> None:
        """Write Chrome trace JSON, which `lab.load` and Perfetto read."""
        from lab.records.tracefile import write_trace

        write_trace(self.trace, Path(path).expanduser())

    def plot(self, ax: Any = None) -> Any:
        """Draw the Gantt chart, on `ax` or a new pyplot figure. Returns the axes."""
        from lab.charts.gantt import draw_gantt

        return draw_gantt(self.trace, ax)

    def plot_breakdown(self, ax: Any = None) -> Any:
        """Draw the breakdown as stacked bars, on `ax` or a new pyplot figure. Returns the axes."""
        from lab.charts.gantt import draw_breakdown

        return draw_breakdown(self.trace, ax)

    def figure(self) -> Any:
        from lab.charts.gantt import draw_gantt

        return draw_gantt(self.trace, None, managed=False).figure

    def _caption(self) -> Caption:
        from lab.analysis.kernels import hot_kernels
        from lab.charts.lanes import layout

        chart = layout(self.trace)
        return Caption(chart.title, chart.notes, [hot_kernels(self.trace)])

    def __repr__(self) -> str:
        from lab.results.text import timeline_text

        return timeline_text(self.trace)


def load_timeline(path: str | PathLike[str]) -> Timeline:
    """Read a trace from `save` or from the OpenCL Intercept Layer. It needs no device."""
    from lab.records.tracefile import read_trace

    return Timeline(read_trace(Path(path).expanduser()))


def recording(name: str) -> Timeline:
    """One of the timelines that ship with the lab. It names its devices and its date."""
    names = sorted(path.stem for path in RECORDINGS.glob("*.json"))
    if name not in names:
        raise LabError(f"There is no recording {name!r}. There are {listed(names)}.")
    return load_timeline(RECORDINGS / f"{name}.json")
