"""A job under controls."""

import html
from collections.abc import Callable
from functools import partial
from threading import Event
from time import monotonic
from typing import Any

import ipywidgets

from lab.charts.svg import breakdown_svg
from lab.engine.execute import plan_for
from lab.experiments.scratch import Scratch
from lab.experiments.sweeping.bench import Bench
from lab.experiments.sweeping.grid import (
    PLAN_KEYWORDS,
    Grid,
    Maker,
    Setting,
    labelled,
    require_function,
)
from lab.experiments.sweeping.rounds import Effort, measure
from lab.experiments.warmup import warm_run
from lab.records.errors import Stopped, message_of
from lab.records.finding import Finding, Findings
from lab.records.points import Point
from lab.results.diff import diff
from lab.results.display import Shown
from lab.results.run import Run
from lab.results.sweep import Sweep
from lab.widgets.background import Latest
from lab.widgets.controls import Controls, first_value, plain, plan_axes
from lab.widgets.views import GanttView, Pictured, wrapping

_QUICK_SWEEP = Effort(repeats=None, budget=0.2, seed=0)
_REDRAW_SECONDS = 0.5


class Explorer(Pictured):
    """`controls` and `buttons` are by name. `run` is the last run, and `sweep` the last sweep."""

    run: Run

    def __init__(self, job: Maker, grid: Grid | None, plan: dict[str, Any]) -> None:
        self._make, self._background = job, Latest(self._ended)
        self.pinned: Run | None = None
        self.sweep: Sweep | None = None
        axes = labelled(grid or {})
        for name in axes.keys() - PLAN_KEYWORDS:
            require_function(job, name)
        start = {name: first_value(axis) for name, axis in axes.items()} | plan
        self._made_with = {name: start[name] for name in axes if name not in PLAN_KEYWORDS}
        self._scratch: Scratch | None = Scratch(job(**self._made_with) if callable(job) else job)
        self.controls = Controls(axes | plan_axes(self._scratch.work) | axes, start, self._moved)
        self._lay_out()
        # The first run is on this thread, so that its errors reach the cell.
        self._run(self.controls.for_job, self.controls.plan, None)

    def wait(self, timeout: float | None = None) -> bool:
        """Until it has caught up with its controls. False if that took too long."""
        return self._background.wait(timeout)

    @property
    def code(self) -> str:
        """The call that makes the run of the current controls."""
        made = f"make_job({_keywords(self.controls.for_job)})" if callable(self._make) else "job"
        return f"lab.run({', '.join(filter(None, [made, _keywords(self.controls.plan)]))})"

    def picture_of(self) -> Shown:
        return self.run

    def _lay_out(self) -> None:
        actions: dict[str, Callable[[], None]] = {
            "Stop": self._background.stop,
            "Pin": self._pin,
            "Code": self._toggle_code,
            "Sweep": self._start_sweep,
        }
        self.buttons = {name: _button(name, action) for name, action in actions.items()}
        self.swept = ipywidgets.Dropdown(options=list(self.controls), layout={"width": "110px"})
        self.status, self._code, self._breakdown, self._change = (
            ipywidgets.HTML() for _ in range(4)
        )
        self.gantt, self.findings = GanttView(), ipywidgets.VBox(layout={"max_width": "920px"})
        self._curve = ipywidgets.Image(
            format="png", layout={"width": "900px", "max_width": "100%", "display": "none"}
        )
        bar = wrapping([*self.buttons.values(), self.swept, self.status])
        panels = [self._code, self.gantt, self._change, self._breakdown, self.findings, self._curve]
        super().__init__([wrapping(list(self.controls.values())), bar, *panels])

    def _moved(self) -> None:
        self._show_code(bool(self._code.value))
        self._start("Running…", partial(self._run, self.controls.for_job, self.controls.plan))

    def _start(self, status: str, task: Callable[[Event], None]) -> None:
        def announced(stop: Event) -> None:
            self.status.value = status
            task(stop)

        self._background.submit(announced)

    def _ended(self, error: Exception | None) -> None:
        """JupyterLab shows nothing of an error in a thread, so it is shown here."""
        if error is None or isinstance(error, Stopped):
            self.status.value = str(error or "")
            return
        message = html.escape(message_of(error))
        style = "color: #B00020; white-space: pre-wrap; line-height: 1.4"
        self.status.value = f'<pre class="lab-error" style="{style}">{message}</pre>'

    def _run(self, for_job: dict[str, Any], plan: dict[str, Any], stop: Event | None) -> None:
        is_same = all(value is self._made_with[name] for name, value in for_job.items())
        if self._scratch is None or not is_same:
            assert callable(self._make)
            self._scratch = None  # or two sizes would be in memory at once
            self._scratch, self._made_with = Scratch(self._make(**for_job)), for_job
        work = self._scratch.work
        self.run = warm_run(work, plan_for(work, plan), self._scratch.restore, stop)
        self._draw()
        old, findings = self.findings.children, self.run.explain()
        preface = [
            ipywidgets.HTML(Findings([], [each], "")._repr_html_()) for each in findings.preface
        ]
        self.findings.children = [*preface, *map(self._finding, findings)]
        for row in old:
            _close(row)

    def _draw(self) -> None:
        self.gantt.show({"": self.run, **({"Pinned: ": self.pinned} if self.pinned else {})})
        self._breakdown.value = breakdown_svg(self.run.trace)
        if self.pinned and self.pinned is not self.run:
            self._change.value = html.escape(diff(self.pinned, self.run).headline)
        else:
            self._change.value = ""

    def _finding(self, finding: Finding) -> Any:
        text = ipywidgets.HTML(f'<div style="line-height: 1.4">{finding._repr_html_()}</div>')
        button = _button("Apply fix", partial(self.controls.apply, finding.fix))
        button.layout.visibility = "visible" if finding.fix else "hidden"
        return ipywidgets.HBox([button, text])

    def _pin(self) -> None:
        self.pinned = None if self.pinned else self.run
        self.buttons["Pin"].description = "Unpin" if self.pinned else "Pin"
        self._draw()

    def _toggle_code(self) -> None:
        self._show_code(not self._code.value)

    def _show_code(self, is_shown: bool) -> None:
        code = f'<code style="user-select: all">{html.escape(self.code)}</code>'
        self._code.value = code if is_shown else ""

    def _start_sweep(self) -> None:
        name, controls, settings = self.swept.value, self.controls, []
        for label, option in controls[name].options:
            value, plan, for_job = plain(option), controls.plan, controls.for_job
            if name in PLAN_KEYWORDS:
                plan |= controls.following(name, value) | {name: value}
            else:
                for_job[name] = value
            settings.append(Setting(dict.fromkeys(for_job) | {name: label}, plan, for_job))
        self._start(f"Sweeping {html.escape(name)}…", partial(self._sweep, name, settings))

    def _sweep(self, name: str, settings: list[Setting], stop: Event) -> None:
        points = {
            index: Point({name: setting.labels[name]}) for index, setting in enumerate(settings)
        }
        self.sweep, drawn_at = Sweep(list(points.values())), monotonic()
        try:
            for _ in measure(Bench(self._make, settings, stop), points, {}, _QUICK_SWEEP):
                if monotonic() - drawn_at > _REDRAW_SECONDS:
                    self._draw_sweep(self.sweep)
                    drawn_at = monotonic()
        finally:
            self._draw_sweep(self.sweep)

    def _draw_sweep(self, sweep: Sweep) -> None:
        self._curve.value, self._curve.layout.display = sweep._repr_png_()[0], "block"


def _button(label: str, action: Callable[[], None]) -> Any:
    button = ipywidgets.Button(description=label, layout={"width": "90px", "flex": "none"})
    button.on_click(lambda _: action())
    return button


def _close(widget: Any) -> None:
    """A widget lives until it is closed, and so do its layout and style."""
    for child in getattr(widget, "children", ()):
        _close(child)
    for part in (widget.layout, getattr(widget, "style", None), widget):
        if part is not None:
            part.close()


def _keywords(values: dict[str, Any]) -> str:
    return ", ".join(f"{name}={_source(name, value)}" for name, value in values.items())


def _source(keyword: str, value: Any) -> str:
    """What cannot be written out goes by its own name, or else by its keyword."""
    parts = value if type(value) in (list, tuple) else [value]
    if all(isinstance(part, str | int | float | None) for part in parts):
        return repr(value)
    name = getattr(value, "__name__", "")
    return name if name.isidentifier() else keyword
