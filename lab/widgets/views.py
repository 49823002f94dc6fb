"""Views of results that are already there. They run nothing."""

import ipywidgets

from lab.experiments.exploring import spelled
from lab.records.errors import LabError
from lab.results.display import Shown
from lab.results.sweep import Sweep
from lab.results.timeline import Timeline
from lab.widgets import panels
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
        start = sweep.points[next(iter(sweep.bests.index), 0)]
        self.controls = {}
        for name in sweep.names:
            labels = list(dict.fromkeys(point.labels.get(name) for point in sweep.points))
            control = selector(
                name, {each: each for each in labels}, f"The point with this {name}."
            )
            control.index = labels.index(start.labels.get(name))
            control.observe(lambda _: self._show(), "index")
            self.controls[name] = control
        box = ipywidgets.VBox([group(list(self.controls.values())), self.status])
        super().__init__([box.add_class("lab-controls"), self.gantt])
        self._show()

    def still(self) -> list[Shown | str]:
        if not self.timeline:
            return [self.status.value, self.sweep]
        return [self.timeline, panels.note(self.gantt.shown[0].settings), self.status.value]

    def _show(self) -> None:
        labels = {name: plain(control.value) for name, control in self.controls.items()}
        given = {name: label for name, label in labels.items() if label is not None}
        place = next((p.labels for p in self.sweep.points if p.labels in (labels, given)), labels)
        try:
            self.timeline = self.sweep.timeline(**place)
            self.gantt.show(
                Chart(self.timeline.trace, "", f"The median run with {spelled(place)}.")
            )
            self.status.value = panels.note(self.sweep.headline)
        except LabError as error:
            self.timeline = None
            self.gantt.show()
            self.status.value = panels.note(str(error), "warning")
        self.update_stills()
