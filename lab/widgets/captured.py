"""A capture's timeline and kernels, over the dashboard of the kernel that is chosen."""

from contextlib import suppress
from functools import partial
from typing import Any

import ipywidgets

from lab.devices import selectors
from lab.devices.discovery import discover
from lab.records.errors import LabError
from lab.records.plan import Plan
from lab.results.capture import Capture
from lab.results.display import Shown
from lab.widgets import panels
from lab.widgets.cells import follow_cells
from lab.widgets.explorer import Explorer
from lab.widgets.pictured import Pictured
from lab.widgets.timeline import Chart, TimelineView

_MOST_CALLS = 100  # on a slider
_NO_JOBS = (
    "This capture has no jobs, so its kernels cannot be opened. To get them, capture again with "
    "jobs=True, or with --jobs after %%lab or splitlab capture."
)


class CaptureView(Pictured):
    """`dashboard` is that of the kernel that is open, and starts with the plan's `keywords`."""

    def __init__(
        self, capture: Capture, keywords: dict[str, Any], namespace: dict[str, Any]
    ) -> None:
        Plan.from_keywords(keywords)
        self.capture, self.timeline = capture, capture.timeline
        self.dashboard: Explorer | None = None
        self._keywords, self._namespace = keywords, namespace
        self._calls: dict[str, list[int]] = {}  # those that can be jobs, by kernel
        words = _NO_JOBS
        with suppress(LabError):
            able, words = capture.launches.query("reason == ''"), capture.summary
            self._calls = {name: own.tolist() for name, own in able.groupby("name").call}
        self.status, self._title = ipywidgets.HTML(), ipywidgets.HTML()
        kind = "note" if self._calls else "warning"
        self.status.value = "".join(panels.note(line, kind) for line in words.splitlines())
        self.gantt = TimelineView(jobs=self._calls, on_kernel=self.choose)
        self.gantt.tab = "Kernels"
        self.gantt.show(Chart(self.timeline.trace))
        super().__init__([self.gantt.add_class("lab-capture"), self.status])
        follow_cells(self._retire, lambda: self.dashboard.cell_ran() if self.dashboard else None)

    def choose(self, name: str) -> Explorer:
        """Put a kernel's dashboard under the list. Its first run is made in the background."""
        if name not in self._calls:
            self.capture.job(name)  # which says why not
        self._retire()
        calls = self._calls[name]
        calls = sorted({*calls[:: -(-len(calls) // _MOST_CALLS)], calls[-1]})
        grid = {} if calls == [0] else {"call": calls}
        start = {"devices": self._own_device(name)} | dict.fromkeys(grid, calls[0]) | self._keywords
        job = partial(self.capture.job, name)
        self.dashboard = Explorer(job, grid, start, self._namespace, within=self)
        self._title.value = panels.note(f"{name}, as a job", "title")
        self.children = [self.gantt, self.status, self._title, self.dashboard]
        return self.dashboard

    def still(self) -> list[Shown | str]:
        opened = [self._title.value, *self.dashboard.still()] if self.dashboard else []
        return [self.timeline, self.status.value, *opened]

    def _retire(self) -> None:
        if self.dashboard:
            self.dashboard.retire()

    def _own_device(self, name: str) -> object:
        """The one that the program used, by its kind if that picks it. None if it is not here."""
        launch = next(each for each in self.capture.replay.steps.launches if each.name == name)
        own = next((each for each in discover() if each.name == launch.device), None)
        return own.kind if own and list(selectors.devices(own.kind)) == [own] else own
