"""The dashboard: a job under controls.

What it shows either matches the controls or is marked as out of date. To that end every result
keeps the `Choice` and the job's version that it was made with, and `_refresh` compares those.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from enum import Enum, auto
from functools import partial
from html import escape
from threading import RLock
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
    why_stale,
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
from lab.results.tuning import Tuning
from lab.widgets import panels
from lab.widgets.background import Background
from lab.widgets.cells import follow_cells
from lab.widgets.code import CodeWriter
from lab.widgets.controls import Controls, first_value
from lab.widgets.pictured import Pictured
from lab.widgets.tabs import DATA_CHANGED, Tabs
from lab.widgets.timeline import Chart, TimelineView

_PARTING_SECONDS = 10  # that a cell which is run again waits for its old dashboard to stop


class _Phase(Enum):
    IDLE = auto()
    RUNNING = auto()
    STUDYING = auto()  # a sweep or a tuning, or about to
    STOPPING = auto()


class Explorer(Pictured):
    """`controls` and `buttons` are by name. `run`, `sweep` and `tuning` are the last of each.

    namespace: the variables among which `code` is to be run, outside IPython.
    within: the view that it is a part of, which passes on the events of their cell.
    """

    lab_failure = traitlets.Unicode().tag(sync=True)  # `splitlab report` looks for it

    def __init__(
        self,
        job: Maker,
        grid: Grid | None,
        keywords: dict[str, Any],
        namespace: dict[str, Any],
        changes_answer: str | Sequence[str] = (),
        within: Pictured | None = None,
    ) -> None:
        axes = {name.removeprefix("plan."): axis for name, axis in labelled(grid or {}).items()}
        Plan.from_keywords({name: v for name, v in keywords.items() if name not in axes})
        if not callable(job):
            jobs_of(job)
        self._exploration = Exploration(job, grid or {}, changes_answer)
        self._writer = CodeWriter(self._exploration, getattr(get_ipython(), "user_ns", namespace))
        self._background, self._lock = Background(self._finish, self._fail), RLock()
        self._latest: Measured | None = None
        self._pinned: Measured | None = None
        self._fix: tuple[Finding, Measured] | None = None  # just applied, to that run
        self._error: Exception | None = None  # of the run of the current controls
        self._progress, self._phase, self._is_on_screen = "", _Phase.IDLE, False
        self._within = within

        start = {name: first_value(axis) for name, axis in axes.items()} | keywords
        self.controls = Controls(axes, start, self._moved)
        self.controls.fit(None if callable(job) else job)
        self.gantt = TimelineView(on_fix=self._apply, on_abandoned=self._stop)
        self._tabs = Tabs(self.gantt, self._exploration)
        super().__init__(self._parts())

        self.gantt.observe(lambda _: self._open_tab(), "tab")
        self.gantt.observe(lambda _: self._resized(), "pixels")
        if within:
            self._is_on_screen = True
            self._moved()
            return
        # The first run is on this thread, so that the cell's later lines can use it.
        self._run(self.controls.choice)
        if self._error and not (axes or isinstance(self._error, BuildError)):
            raise self._error
        self._is_on_screen = True
        self._finish()
        follow_cells(self.retire, self.cell_ran)

    @property
    def run(self) -> Run | None:
        return self._latest.run if self._latest else None

    @property
    def pinned(self) -> Run | None:
        return self._pinned.run if self._pinned else None

    @property
    def sweep(self) -> Sweep | None:
        return self._tabs.sweep

    @property
    def tuning(self) -> Tuning | None:
        return self._tabs.tuning

    @property
    def code(self) -> str:
        """The line that makes the run of the current controls."""
        return self._writer.line(self.controls.choice)

    def wait(self, timeout: float | None = None) -> bool:
        """Wait until it has caught up with its controls. Returns False if that took too long."""
        return self._background.wait(timeout)

    def retire(self) -> None:
        """Stop, as when its cell is run again, or it would slow later timings unseen."""
        self._stop()
        self.wait(_PARTING_SECONDS)
        self._exploration.forget()

    def cell_ran(self) -> None:
        """A cell may have changed what the job is made of, or given its name to something else."""
        self._exploration.may_be_outdated = True
        if self._shows_code:
            self._refresh()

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
                ("Run", "Run again with these settings and the job as it now is.", self._rerun),
                (
                    "Stop",
                    "End the run, the sweep or the tuning, after the chunks in flight.",
                    self._stop,
                ),
                ("Pin", "Keep this run under the next ones, on one time axis.", self._pin),
                ("Code", "Show the line of Python that makes this run.", self._toggle_code),
                ("More", "Show the controls that are seldom needed.", self._toggle_rare),
                ("Tune", "Try variants of the kernel, and show the fastest.", self._ask_tuning),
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

    def _rerun(self) -> None:
        self._exploration.may_be_outdated = True
        self._moved()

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
        name, choice = self.swept.value, self.controls.choice
        choices = self.controls.choices_along(name)
        self._study(f"Sweeping {name}", choice, partial(self._tabs.run_sweep, name, choices))

    def _ask_tuning(self) -> None:
        choice = self.controls.choice
        self._study("Tuning", choice, partial(self._tabs.run_tuning, choice))

    def _study(self, title: str, choice: Choice, study: Callable[[], None]) -> None:
        """Queue it behind the run that is under way, so that the chart is up to date."""

        def task() -> None:
            with self._telling(title):
                study()

        with self._lock:
            if self._phase is not _Phase.RUNNING:
                self._replace(partial(self._catch_up, choice), _Phase.RUNNING, f"{title}…")
            self._phase = _Phase.STUDYING
            self._background.submit(task)

    def _open_tab(self) -> None:
        with self._lock:
            if self._latest and self._tabs.lacks(self.gantt.tab, self._latest.choice):
                self._phase = _Phase.RUNNING if self._phase is _Phase.IDLE else self._phase
                self._refresh()
                self._background.submit(self._fill_tab)

    def _resized(self) -> None:
        if self._tabs.has_pictures:
            self._background.submit(self._tabs.redraw)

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
        with suppress(Exception):  # the run, or else the study, will say what is wrong
            self._exploration.work(choice)
        if not (self._error or (self._latest and not self._why_stale(self._latest, choice))):
            self._run(choice)
        self._refresh()

    def _fill_tab(self) -> None:
        name, latest = self.gantt.tab, self._latest
        if latest and self._tabs.lacks(name, latest.choice):
            with self._telling(f"Filling the {name} tab"):
                self._tabs.fill(name, latest.choice)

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
        (self._within or self).update_stills()

    # What it shows

    def _draw(self) -> None:
        if latest := self._latest:
            charts = [Chart(latest.run.trace, "", latest.caption)]
            if (pinned := self._pinned) and pinned is not latest:
                since = f" {DATA_CHANGED}" * (pinned.version != latest.version)
                charts.append(Chart(pinned.run.trace, "Pinned: ", pinned.caption + since))
            self.gantt.show(*charts, fills_tabs=False)
        self._refresh()

    def _refresh(self) -> None:
        with self._lock:
            choice, latest, pinned, outcomes = self.controls.choice, self._latest, self._pinned, []
            self.gantt.stale = self._why_stale(latest, choice) if latest else ""
            self._tabs.compare(choice)
            version = self._exploration.version
            if latest and not self.gantt.stale:
                if self._fix and self._fix[1] is not latest:
                    outcomes.append((self._fix[1], outcome_of(*self._fix, latest)))
                if pinned and pinned is not latest:
                    change = change_from(pinned, latest).headline
                    outcomes.append((pinned, f"Against the pinned run. {change}."))
            self._outcome.value = "".join(
                panels.note(words + f" {DATA_CHANGED}" * (before.version != version), "outcome")
                for before, words in outcomes
            )
            self._code.value = self._code_html() if self._shows_code else ""
            if tuple(names := self.controls.shown) != self.swept.options:
                kept = self.swept.value if self.swept.value in names else None
                self.swept.options = names
                self.swept.value = kept or ("share" if "share" in names else names[0])
            self.buttons["Stop"].disabled = self._phase is _Phase.IDLE
            self.buttons["Pin"].disabled = not latest
            self._show_status()

    def _why_stale(self, shown: Measured, wanted: Choice) -> str:
        is_old = shown.version != self._exploration.version
        return why_stale(shown.choice.labels, wanted.labels) or DATA_CHANGED * is_old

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


def _button(label: str, tip: str, action: Callable[[], None]) -> Any:
    button = ipywidgets.Button(description=label, tooltip=tip)
    button.on_click(lambda _: action())
    return button


def _toggled(button: Any, was_on: bool) -> bool:
    (button.remove_class if was_on else button.add_class)("lab-on")
    return not was_on
