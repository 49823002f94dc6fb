"""The dashboard: a job under controls.

What it shows either matches the controls or is marked as out of date. To that end every run and
sweep keeps the `Choice` that it was made with, and `_refresh` compares those with the controls.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from enum import Enum, auto
from functools import partial
from html import escape
from threading import RLock
from time import monotonic
from typing import Any

import ipywidgets
import traitlets
from IPython import get_ipython

from lab.experiments.exploring import (
    Choice,
    Exploration,
    Measured,
    change_from,
    outcome_of,
    spelled,
)
from lab.experiments.sweeping.grid import Grid, Maker, labelled
from lab.jobs.work import jobs_of
from lab.records import progress
from lab.records.errors import BuildError, Stopped, message_of
from lab.records.finding import Finding
from lab.records.plan import Plan
from lab.results.display import Shown
from lab.results.run import Run
from lab.results.sweep import Sweep
from lab.widgets import panels
from lab.widgets.background import Background
from lab.widgets.code import CodeWriter
from lab.widgets.controls import Controls, first_value
from lab.widgets.pictured import Pictured
from lab.widgets.tabs import Tabs
from lab.widgets.timeline import Chart, TimelineView

_REDRAW_SECONDS = 0.5
_PARTING_SECONDS = 10  # that a cell which is run again waits for its old dashboard to stop


class _Phase(Enum):
    IDLE = auto()
    RUNNING = auto()
    SWEEPING = auto()  # or about to
    STOPPING = auto()


class Explorer(Pictured):
    """`controls` and `buttons` are by name. `run` is the last run, and `sweep` the last sweep.

    namespace: the variables among which `code` is to be run, outside IPython.
    """

    lab_failure = traitlets.Unicode().tag(sync=True)  # `splitlab report` looks for it

    def __init__(
        self, job: Maker, grid: Grid | None, keywords: dict[str, Any], namespace: dict[str, Any]
    ) -> None:
        axes = {name.removeprefix("plan."): axis for name, axis in labelled(grid or {}).items()}
        Plan.from_keywords({name: v for name, v in keywords.items() if name not in axes})
        if not callable(job):
            jobs_of(job)
        self._exploration = Exploration(job, grid or {})
        self._writer = CodeWriter(self._exploration, getattr(get_ipython(), "user_ns", namespace))
        self._background, self._lock = Background(self._finish, self._fail), RLock()
        self._latest: Measured | None = None
        self._pinned: Measured | None = None
        self._fix: tuple[Finding, Measured] | None = None  # just applied, to that run
        self._error: Exception | None = None  # of the run of the current controls
        self._progress, self._phase, self._is_on_screen = "", _Phase.IDLE, False
        self.sweep: Sweep | None = None

        start = {name: first_value(axis) for name, axis in axes.items()} | keywords
        self.controls = Controls(axes, start, self._moved)
        self.controls.fit(None if callable(job) else job)
        self.gantt = TimelineView(on_fix=self._apply, on_abandoned=self._stop)
        self._tabs = Tabs(self.gantt, self._exploration)
        super().__init__(self._parts())

        # The first run is on this thread, so that the cell's later lines can use it.
        self._run(self.controls.choice)
        if self._error and not (axes or isinstance(self._error, BuildError)):
            raise self._error
        self._is_on_screen = True
        self._finish()
        self.gantt.observe(lambda _: self._open_tab(), "tab")
        self.gantt.observe(lambda _: self._resized(), "pixels")
        self._follow_cells()

    @property
    def run(self) -> Run | None:
        return self._latest.run if self._latest else None

    @property
    def pinned(self) -> Run | None:
        return self._pinned.run if self._pinned else None

    @property
    def code(self) -> str:
        """The line that makes the run of the current controls."""
        return self._writer.line(self.controls.choice)

    def wait(self, timeout: float | None = None) -> bool:
        """Wait until it has caught up with its controls. Returns False if that took too long."""
        return self._background.wait(timeout)

    def still(self) -> list[Shown | str]:
        parts: list[Shown | str] = [panels.error_box(self._error)] if self._error else []
        if latest := self._latest:
            pinned = self._pinned
            parts += [
                change_from(pinned, latest) if pinned and pinned is not latest else latest.run
            ]
            parts += [panels.note(each.prefix + each.settings) for each in self.gantt.shown]
            parts += [self._outcome.value, self.gantt.whole_findings._repr_html_()]
        return parts + self._tabs.still

    def _parts(self) -> list[Any]:
        self.buttons = {
            name: _button(name, tip, action)
            for name, tip, action in [
                ("Run", "Run again with these settings.", self._moved),
                ("Stop", "End the run or the sweep, after the chunks in flight.", self._stop),
                ("Pin", "Keep this run under the next ones, on one time axis.", self._pin),
                ("Code", "Show the line of Python that makes this run.", self._toggle_code),
                ("More", "Show the controls that are seldom needed.", self._toggle_rare),
                ("Sweep", "Verify and time every value of the control beside it.", self._ask_sweep),
            ]
        }
        self.swept = ipywidgets.Dropdown(tooltip="The control to sweep.")
        self.status, self._code, self._outcome = (ipywidgets.HTML() for _ in range(3))
        self._shows_code = False
        *others, sweep = self.buttons.values()
        toolbar = ipywidgets.HBox([*others, ipywidgets.HBox([sweep, self.swept]), self.status])
        toolbar.add_class("lab-toolbar").add_class("lab-ruled")
        groups = [self.controls.for_job, self.controls.for_plan.add_class("lab-ruled")]
        rows = groups if self.controls.for_job.children else [groups[1].remove_class("lab-ruled")]
        box = ipywidgets.VBox([*rows, toolbar, self._code]).add_class("lab-controls")
        return [box, self._outcome, self.gantt]

    # What the reader does

    def _moved(self) -> None:
        with self._lock:
            self._error = self._fix = None
            self._replace(partial(self._run, self.controls.choice), _Phase.RUNNING, "Running…")

    def _apply(self, finding: Finding) -> None:
        with self._lock:
            before = self._latest
            self.controls.apply(finding.fix)
            self._fix = (finding, before) if before else None

    def _stop(self) -> None:
        with self._lock:
            if self._phase is not _Phase.IDLE:
                words = "Stopping, as soon as the step in hand ends…"
                self._replace(lambda: None, _Phase.STOPPING, words)

    def _pin(self) -> None:
        with self._lock:
            self._pinned = None if self._pinned else self._latest
            self.buttons["Pin"].description = "Unpin" if self._pinned else "Pin"
            self._draw()
            self._background.submit()

    def _toggle_code(self) -> None:
        self._shows_code = _toggled(self.buttons["Code"], self._shows_code)
        self._refresh()

    def _toggle_rare(self) -> None:
        self.controls.shows_rare = _toggled(self.buttons["More"], self.controls.shows_rare)
        self.controls.lay_out()
        self._refresh()

    def _ask_sweep(self) -> None:
        """Queue a sweep behind the run that is under way, so that the chart is up to date."""
        name, choice = self.swept.value, self.controls.choice
        with self._lock:
            if self._phase is not _Phase.RUNNING:
                self._replace(partial(self._catch_up, choice), _Phase.RUNNING, f"Sweeping {name}…")
            sweep = partial(self._sweep, name, choice, self.controls.choices_along(name))
            self._phase = _Phase.SWEEPING
            self._background.submit(sweep)

    def _open_tab(self) -> None:
        with self._lock:
            if self._latest and self._tabs.lacks(self.gantt.tab, self._latest.choice):
                self._phase = _Phase.RUNNING if self._phase is _Phase.IDLE else self._phase
                self._refresh()
                self._background.submit(self._fill_tab)

    def _resized(self) -> None:
        if self._tabs.has_pictures:
            self._background.submit(self._tabs.redraw)

    def _follow_cells(self) -> None:
        """Stop when its cell is run again, or it would slow later timings unseen."""
        shell: Any = get_ipython()
        if not (hasattr(shell, "get_parent") and (request := shell.get_parent())):
            return
        cell, source = request["metadata"].get("cellId"), request["content"].get("code")

        def before(info: Any) -> None:
            if info.cell_id == cell if cell else info.raw_cell == source:
                shell.events.unregister("pre_run_cell", before)
                shell.events.unregister("post_run_cell", after)
                self._stop()
                self.wait(_PARTING_SECONDS)
                self._exploration.forget()

        def after(_result: Any) -> None:
            if self._shows_code:  # the cell may have given one of its names to something else
                self._refresh()

        shell.events.register("pre_run_cell", before)
        shell.events.register("post_run_cell", after)

    # The work, which is done in the background

    def _replace(self, task: Callable[[], None], phase: _Phase, words: str) -> None:
        self._phase, self._progress = phase, words
        self._refresh()
        self._background.replace(task)

    def _run(self, choice: Choice) -> None:
        try:
            with self._telling("Running"):
                self.controls.fit(self._exploration.work(choice))
                rivals = [each for each in (self._pinned, self._fix and self._fix[1]) if each]
                measured = self._exploration.measure(choice, rivals)
        except Stopped:
            raise
        except Exception as error:
            with self._lock:
                if choice.labels == self.controls.choice.labels:
                    self._fail(error)
            return
        with self._lock:
            self._latest = measured
            self._tabs.drop_outdated(choice)
            self._draw()
        self.gantt.fill_tabs()
        self._fill_tab()

    def _catch_up(self, choice: Choice) -> None:
        if not (self._error or (self._latest and self._latest.choice.labels == choice.labels)):
            self._run(choice)

    def _fill_tab(self) -> None:
        name, latest = self.gantt.tab, self._latest
        if latest and self._tabs.lacks(name, latest.choice):
            with self._telling(f"Filling the {name} tab"):
                self._tabs.fill(name, latest.choice)

    def _sweep(self, name: str, choice: Choice, choices: list[Choice]) -> None:
        self._tabs.begin_sweep(name, choice)
        due, remark = 0.0, "This sweep was stopped before its end."

        def changed(sweep: Sweep) -> None:
            nonlocal due
            self.sweep = sweep
            if monotonic() > due:
                self._tabs.show_sweep(sweep)
                self._refresh()
                due = monotonic() + _REDRAW_SECONDS

        try:
            with self._telling(f"Sweeping {name}"):
                self._exploration.sweep(name, choices, changed)
            remark = ""
        finally:
            if self.sweep:
                self._tabs.show_sweep(self.sweep, remark)

    def _telling(self, title: str) -> AbstractContextManager[None]:
        self._tell(f"{title}…")
        return (
            progress.shown(title, self._tell) if self._is_on_screen else progress.shown("explore")
        )

    def _fail(self, error: Exception) -> None:
        self._error = error
        self._show_status()

    def _tell(self, words: str) -> None:
        with self._lock:
            if self._phase is not _Phase.STOPPING:
                self._progress = words
                self._show_status()

    def _finish(self) -> None:
        with self._lock:
            if self._background.has_more:
                return
            self._progress = "Stopped." * (self._phase is _Phase.STOPPING)
            self._phase = _Phase.IDLE
            self._refresh()
        self.update_stills()

    # What it shows

    def _draw(self) -> None:
        if latest := self._latest:
            charts = [Chart(latest.run.trace, "", latest.caption)]
            if (pinned := self._pinned) and pinned is not latest:
                charts.append(Chart(pinned.run.trace, "Pinned: ", pinned.caption))
            self.gantt.show(*charts, fills_tabs=False)
        self._refresh()

    def _refresh(self) -> None:
        with self._lock:
            choice, latest, pinned, outcomes = self.controls.choice, self._latest, self._pinned, []
            self.gantt.stale = _why_stale(latest.choice, choice) if latest else ""
            self._tabs.compare_sweep(choice)
            if latest and not self.gantt.stale:
                if self._fix and self._fix[1] is not latest:
                    outcomes.append(outcome_of(*self._fix, latest))
                if pinned and pinned is not latest:
                    change = change_from(pinned, latest).headline
                    outcomes.append(f"Against the pinned run. {change}.")
            self._outcome.value = "".join(panels.note(each, "outcome") for each in outcomes)
            self._code.value = self._code_html() if self._shows_code else ""
            if tuple(names := self.controls.shown) != self.swept.options:
                kept = self.swept.value if self.swept.value in names else None
                self.swept.options = names
                self.swept.value = kept or ("share" if "share" in names else names[0])
            self.buttons["Stop"].disabled = self._phase is _Phase.IDLE
            self.buttons["Pin"].disabled = not latest
            self._show_status()

    def _show_status(self) -> None:
        error = panels.error_box(self._error) if self._error else ""
        self.status.value = escape(self._progress) + error
        self.lab_failure = message_of(self._error) if self._error else ""

    def _code_html(self) -> str:
        code = self.code
        html = f'<code class="lab-code tex2jax_ignore mathjax_ignore">{escape(code)}</code>'
        new = [name for name in self._writer.new_names if name in code]
        words = "".join(f"The new variable {name} holds what had no name. " for name in new)
        return html + panels.note(f"{words}This line writes to the job's own arrays.")


def _why_stale(shown: Choice, wanted: Choice) -> str:
    names = dict.fromkeys([*shown.labels, *wanted.labels])
    differs = [name for name in names if shown.labels.get(name) != wanted.labels.get(name)]
    then = {name: shown.labels.get(name, "default") for name in differs}
    return f"Out of date: this run had {spelled(then)}" if then else ""


def _button(label: str, tip: str, action: Callable[[], None]) -> Any:
    button = ipywidgets.Button(description=label, tooltip=tip)
    button.on_click(lambda _: action())
    return button


def _toggled(button: Any, was_on: bool) -> bool:
    (button.remove_class if was_on else button.add_class)("lab-on")
    return not was_on
