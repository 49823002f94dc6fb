"""A job under sliders."""

import html
from base64 import b64encode
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from typing import Any

import ipywidgets

from lab.experiments.scratch import Scratch
from lab.experiments.warmup import warm_run
from lab.records.errors import LabError
from lab.records.plan import Plan
from lab.results.run import Run
from lab.runtime import selectors
from lab.runtime.execute import plan_for
from lab.runtime.job import Job
from lab.runtime.work import Chain, Work

Grid = Mapping[str, Sequence[Any] | Mapping[str, Any]]

_PLAN_KEYWORDS = {field.name for field in fields(Plan)}


class Explorer(ipywidgets.VBox):  # type: ignore[misc]
    """Sliders over a Gantt chart. `controls` holds the sliders by name, and `run` the last run."""

    run: Run

    def __init__(
        self, job: Work | Callable[..., Work], grid: Grid | None, plan: dict[str, Any]
    ) -> None:
        self._make, self._plan = job, plan
        grid = dict(grid or {})
        self._scratch: Scratch | None
        first = {name: _slider(name, values, None).value for name, values in grid.items()}
        self._made_with = {name: first[name] for name in first.keys() - _PLAN_KEYWORDS}
        self._scratch = Scratch(job(**self._made_with) if callable(job) else job)
        grid = {**_default_grid(self._scratch.work, plan, grid), **grid}
        if not callable(job) and (strangers := sorted(set(grid) - _PLAN_KEYWORDS)):
            raise LabError(
                f"{strangers[0]!r} is not a plan keyword, so it goes to the job. "
                "Pass a function that takes it and makes the job."
            )
        self.controls = {
            name: _slider(name, values, plan.get(name)) for name, values in grid.items()
        }
        self._chart = ipywidgets.Image(format="png", layout={"width": "900px", "max_width": "100%"})
        self._status = ipywidgets.HTML()
        sliders = ipywidgets.Box(list(self.controls.values()), layout={"flex_flow": "row wrap"})
        super().__init__([sliders, self._status, self._chart])
        self._redraw()
        for control in self.controls.values():
            control.observe(self._on_change, "value")

    def _on_change(self, _change: object) -> None:
        self._status.value = "Running…"
        try:
            self._redraw()
        except BaseException as error:  # JupyterLab shows nothing of an error in a callback
            message = html.escape(f"{type(error).__name__}: {error}")
            self._status.value = (
                f'<pre style="color: #B00020; white-space: pre-wrap">{message}</pre>'
            )
            raise
        self._status.value = ""

    def _redraw(self) -> None:
        values = {name: control.value for name, control in self.controls.items()}
        moved = {name: values.pop(name) for name in _PLAN_KEYWORDS & set(values)}
        if self._scratch is None or values != self._made_with:
            self._scratch = None  # or two sizes would be in memory at once
            job = self._make(**values) if callable(self._make) else self._make
            self._scratch = Scratch(job)
            self._made_with = values
        plan = plan_for(self._scratch.work, self._plan | moved)
        self.run = warm_run(self._scratch.work, plan, self._scratch.restore)
        self._chart.value, self._picture_size = self.run._repr_png_()

    def _repr_mimebundle_(self, **kwargs: Any) -> Any:
        """Live in JupyterLab; a picture wherever widgets are not."""
        bundle = super()._repr_mimebundle_(**kwargs)
        bundle |= {"text/plain": repr(self.run), "image/png": b64encode(self._chart.value).decode()}
        return bundle, {"image/png": self._picture_size}


def _default_grid(work: Work, plan: Mapping[str, Any], given: Grid) -> Grid:
    grid: dict[str, Sequence[Any]] = {}
    checked = plan_for(work, plan)
    is_split = isinstance(work, Job) and not work.kernel.runs_whole
    has_a_cut = (is_split or isinstance(work, Chain)) and not {"devices", "policy"} & set(given)
    if (
        has_a_cut
        and len(selectors.devices(checked.devices)) > 1
        and plan.get("policy", "static") == "static"
    ):
        grid["share"] = [step / 20 for step in range(21)]
    if is_split and not callable(checked.policy):
        grid["chunks"] = [2, 4, 8, 16, 32, 64, 128]
    return grid


def _slider(name: str, values: Sequence[Any] | Mapping[str, Any], given: Any) -> Any:
    """It starts at the plan's value if there is one, else in the middle."""
    options = list(values.items()) if isinstance(values, Mapping) else [(str(v), v) for v in values]
    if given is not None and given not in [value for _, value in options]:
        options.append((str(given), given))
        if all(isinstance(value, int | float) for _, value in options):
            options.sort(key=lambda option: option[1])
    if not options:
        raise LabError(f"The grid gives no values for {name!r}.")
    start = options[len(options) // 2][1] if given is None else given
    return ipywidgets.SelectionSlider(
        options=options, value=start, description=name, continuous_update=False
    )
