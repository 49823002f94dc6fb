"""Views of results that are already there. They run nothing."""

from functools import partial
from threading import RLock

import ipywidgets

from lab.experiments.exploring import spelled, why_stale
from lab.records.errors import LabError
from lab.results.display import Shown
from lab.results.sweep import Sweep
from lab.results.timeline import Timeline
from lab.widgets import panels
from lab.widgets.background import Background
from lab.widgets.controls import group, plain, selector
from lab.widgets.pictured import Pictured
from lab.widgets.timeline import Chart, TimelineView


class GanttView(Pictured):
    """One timeline, to zoom into and to ask about."""

    def __init__(self, timeline: Timeline) -> None:
        self.timeline, self.gantt = timeline, TimelineView()
        self.gantt.show(Chart(timeline.trace))
        super().__init__([self.gantt])

    def still(self) -> list[Shown | str]:
        return [self.timeline]


class SweepView(Pictured):
    """Controls over a finished sweep. Each point shows its median run."""

    def __init__(self, sweep: Sweep) -> None:
        self.sweep, self.gantt, self.status = sweep, TimelineView(), ipywidgets.HTML()
        self.timeline: Timeline | None = None
        self._drawn: dict[str, object] = {}  # the labels of the chart on the page
        self._background, self._lock = Background(self.update_stills, self._fail), RLock()
        start = sweep.points[next(iter(sweep.bests.index), 0)]
        self.controls = {}
        for name in sweep.names:
            labels = list(dict.fromkeys(point.labels.get(name) for point in sweep.points))
            control = selector(
                name, {each: each for each in labels}, f"The point with this {name}."
            )
            control.index = labels.index(start.labels.get(name))
            control.observe(lambda _: self._moved(), "index")
            self.controls[name] = control
        box = ipywidgets.VBox([group(list(self.controls.values())), self.status])
        super().__init__([box.add_class("lab-controls"), self.gantt])
        self._draw(*self._chosen())

    def wait(self, timeout: float | None = None) -> bool:
        """Wait until it has caught up with its controls. Returns False if that took too long."""
        return self._background.wait(timeout)

    def still(self) -> list[Shown | str]:
        if not self.gantt.shown:
            return [self.status.value, self.sweep]
        trace, _, settings = self.gantt.shown[0]
        return [Timeline(trace), panels.note(settings), self.status.value]

    def _moved(self) -> None:
        """Drawing takes longer than a step of a slider, so only the latest point is drawn."""
        self._mark()
        self._background.replace(partial(self._draw, *self._chosen()))

    def _chosen(self) -> tuple[dict[str, object], Timeline | None, str]:
        """The point's labels, its timeline if it has one, and the HTML to go with it."""
        labels = self._labels()
        given = {name: label for name, label in labels.items() if label is not None}
        place = next((p.labels for p in self.sweep.points if p.labels in (labels, given)), labels)
        try:
            self.timeline = self.sweep.timeline(**place)
            return place, self.timeline, panels.note(self.sweep.headline)
        except LabError as error:
            self.timeline = None
            return place, None, panels.note(str(error), "warning")

    def _labels(self) -> dict[str, object]:
        return {name: plain(control.value) for name, control in self.controls.items()}

    def _draw(self, labels: dict[str, object], timeline: Timeline | None, status: str) -> None:
        caption = f"The median run with {spelled(labels)}."
        charts = [Chart(timeline.trace, "", caption)] if timeline else []
        self.gantt.show(*charts, fills_tabs=False)
        self.status.value, self._drawn = status, labels
        self._mark()
        self.gantt.fill_tabs()

    def _mark(self) -> None:
        with self._lock:
            self.gantt.stale = why_stale(self._drawn, self._labels())

    def _fail(self, error: Exception) -> None:
        self.status.value = panels.error_box(error)
