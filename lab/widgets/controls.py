"""The controls of a plan and a grid, kept consistent with each other."""

from collections.abc import Callable, Mapping
from itertools import starmap
from typing import Any

import ipywidgets

from lab.devices import selectors
from lab.experiments.sweeping.grid import PLAN_KEYWORDS, label_of
from lab.jobs.job import Job
from lab.jobs.work import Chain, Work
from lab.records.plan import CHOICES

Axes = dict[str, dict[Any, Any]]

_MENUS = ("devices", "policy", "transfer", "drive", "how")
_LOOK = {"layout": {"width": "295px"}, "style": {"description_width": "64px"}}


class _Unset(str):
    """Stands for None, which to a widget means that nothing is selected."""


UNSET = _Unset("auto")


def plain(value: Any) -> Any:
    return None if value is UNSET else value


def plan_axes(work: Work) -> Axes:
    """The plan's keywords that this kind of work takes. None leaves one to the lab."""
    present = selectors.devices()
    choices = list(dict.fromkeys(device.kind for device in present))
    if any(device.kind == "cpu" and device.max_parts > 1 for device in present):
        choices.append("cpu/2")
    if "cpu" in choices and "gpu" in choices:
        choices.append("cpu+gpu")
    values: dict[str, list[Any]] = {
        "devices": [None, *choices, "pair"],
        "policy": [None, *CHOICES["policy"][1:]],
        "transfer": [None, *CHOICES["transfer"][1:]],
        "share": [None, *(step / 20 for step in range(21))],
        "chunks": [None, *(2**power for power in range(11))],
        "depth": [None, 1, 2, 3, 4, 8],
        "drive": [None, *CHOICES["drive"][1:]],
        "how": [None, *CHOICES["how"][1:]],
    }
    if isinstance(work, Chain):
        names = list(values)
    elif not (isinstance(work, Job) and work.kernel.runs_whole):
        names = list(values)[:-1]
    else:
        names = ["devices", "transfer", "drive", "depth"]
    unset = {"devices": "default", "drive": "threads", "how": "ahead"}
    return {
        name: {unset.get(name, "auto") if value is None else value: value for value in values[name]}
        for name in names
    }


def first_value(axis: Mapping[Any, Any]) -> Any:
    """Where the control for a grid's name starts: in the middle."""
    return list(axis.values())[len(axis) // 2]


class Controls(dict[str, Any]):
    """Widgets by name. `changed` is called once for each move, however many others it moves."""

    def __init__(self, axes: Axes, start: Mapping[str, Any], changed: Callable[[], None]) -> None:
        self._changed, self._is_moving = changed, False
        self._fixed = {name: value for name, value in start.items() if name not in axes}
        for name, axis in axes.items():
            options = [
                (str(label), UNSET if value is None else value) for label, value in axis.items()
            ]
            kind = ipywidgets.Dropdown if name in _MENUS else ipywidgets.SelectionSlider
            self[name] = kind(options=options, description=name, **_LOOK)
            self._set(name, start.get(name))
            self[name].observe(lambda _, name=name: self._moved(name), "index")

    @property
    def plan(self) -> dict[str, Any]:
        values = self._fixed | {
            n: plain(control.value) for n, control in self.items() if n in PLAN_KEYWORDS
        }
        return {name: value for name, value in values.items() if value is not None}

    @property
    def for_job(self) -> dict[str, Any]:
        return {
            name: plain(control.value)
            for name, control in self.items()
            if name not in PLAN_KEYWORDS
        }

    def apply(self, keywords: Mapping[str, Any]) -> None:
        self._is_moving = True
        try:
            for name, value in keywords.items():
                self._set(name, value)
        finally:
            self._is_moving = False
        self._changed()

    def following(self, name: str, value: Any) -> dict[str, Any]:
        """What else must change for a keyword to take a value."""
        plan = self.plan | {name: value}
        if plan.get("share") is not None:
            if name == "devices" and len(selectors.devices(value or "all")) != 2:
                return {"share": None}
            if plan.get("policy") not in (None, "auto", "static"):
                return {"share": None} if name == "policy" else {"policy": "static"}
        if callable(plan.get("policy")) and plan.get("chunks"):
            return {"chunks": None} if name == "policy" else {"policy": None}
        return {"batch": None} if name == "how" and value != "device" else {}

    def _moved(self, name: str) -> None:
        if not self._is_moving:
            self.apply(self.following(name, plain(self[name].value)))

    def _set(self, name: str, value: Any) -> None:
        if name not in self:
            self._fixed[name] = value
            return
        options, value = list(self[name].options), UNSET if value is None else value

        def matches(label: str, option: Any) -> bool:
            return option is value or (name in PLAN_KEYWORDS and value in (option, label))

        if not any(starmap(matches, options)):
            options.append((str(label_of(value)), value))
            if all(option is UNSET or isinstance(option, int | float) for _, option in options):
                options.sort(key=lambda option: -1 if option[1] is UNSET else option[1])
            self[name].options = options
        self[name].index = list(starmap(matches, options)).index(True)
