"""Widgets that show results."""

from base64 import b64encode
from typing import Any

import ipywidgets

from lab.charts.svg import gantt_svg
from lab.records.errors import LabError
from lab.results.display import Shown
from lab.results.sweep import Sweep
from lab.results.timeline import Timeline
from lab.widgets.controls import UNSET, plain

_STEPS = 10_000  # of the zoom slider


class Pictured(ipywidgets.VBox):  # type: ignore[misc]
    """Live in JupyterLab, and a picture wherever widgets are not."""

    def picture_of(self) -> Shown:
        raise NotImplementedError

    def _repr_mimebundle_(self, **kwargs: Any) -> Any:
        png, size = self.picture_of()._repr_png_()
        bundle = {"text/plain": repr(self.picture_of()), "image/png": b64encode(png).decode()}
        return super()._repr_mimebundle_(**kwargs) | bundle, {"image/png": size}


class GanttView(Pictured):
    """Timelines on one time axis. Drag an end of `zoom` to zoom, and its middle to pan."""

    def __init__(self, timeline: Timeline | None = None) -> None:
        self.chart = ipywidgets.HTML(layout={"max_width": "920px"})
        self.zoom = ipywidgets.IntRangeSlider(
            value=(0, _STEPS), max=_STEPS, description="zoom, pan", readout=False, behavior="drag",
            layout={"width": "100%", "max_width": "920px"}, style={"description_width": "116px"},
        )  # fmt: skip
        self._shown: dict[str, Timeline] = {}
        self.zoom.observe(lambda _: self._draw(), "value")
        super().__init__([self.chart, self.zoom])
        self.show({"": timeline} if timeline else {})

    def show(self, timelines: dict[str, Timeline]) -> None:
        """They are by the prefix of their titles."""
        self._shown = timelines
        self._draw()

    def picture_of(self) -> Shown:
        return next(iter(self._shown.values()))

    def _draw(self) -> None:
        shown, (first, last) = self._shown, self.zoom.value
        step = max((timeline.wall for timeline in shown.values()), default=0) / _STEPS
        window = first * step, max(last, first + 1) * step
        self.chart.value = "".join(
            gantt_svg(t.trace, *window, prefix) for prefix, t in shown.items()
        )


class SweepView(Pictured):
    """Sliders over a finished sweep. Each point shows its median run, and nothing is run again."""

    def __init__(self, sweep: Sweep) -> None:
        self.sweep, self.gantt, self.status = sweep, GanttView(), ipywidgets.Label()
        start = sweep.points[next(iter(sweep.bests.index), 0)]
        self.controls = {}
        for name in sweep.names:
            labels = dict.fromkeys(point.labels.get(name) for point in sweep.points)
            options = [(str(label), UNSET if label is None else label) for label in labels]
            slider = ipywidgets.SelectionSlider(
                options=options, index=list(labels).index(start.labels.get(name)), description=name
            )
            slider.observe(lambda _: self._show(), "index")
            self.controls[name] = slider
        super().__init__([wrapping(list(self.controls.values())), self.status, self.gantt])
        self._show()

    def picture_of(self) -> Shown:
        return self.gantt.picture_of() if self.gantt.chart.value else self.sweep

    def _show(self) -> None:
        try:
            labels = {name: plain(control.value) for name, control in self.controls.items()}
            self.gantt.show({"": self.sweep.timeline(**labels)})
            self.status.value = self.sweep.headline
        except LabError as error:
            self.gantt.show({})
            self.status.value = str(error)


def wrapping(children: list[Any]) -> Any:
    return ipywidgets.Box(children, layout={"flex_flow": "row wrap", "max_width": "920px"})
