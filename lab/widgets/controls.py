"""The controls of a plan and a grid, kept consistent with each other."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from numbers import Real
from threading import RLock
from typing import Any

import ipywidgets
import numpy as np

from lab.analysis.standings import numbers_in
from lab.devices import selectors
from lab.engine.run import plan_for
from lab.experiments.exploring import Choice
from lab.experiments.sweeping.grid import PLAN_KEYWORDS, label_of
from lab.jobs.job import Job
from lab.jobs.work import Chain, Work
from lab.records.errors import LabError
from lab.records.plan import CHOICES, Plan

Axes = dict[str, dict[Any, Any]]

_TIPS = {
    "devices": "Which devices take part. cpu/2 is two halves of the CPU.",
    "policy": "How the work is handed out: in fixed shares (static), in equal chunks to whichever "
    "device is free (dynamic), in shrinking chunks (guided), or by measured speeds (auto).",
    "share": "The first device's fraction of the work. It makes the policy static.",
    "chunks": "How many pieces the range is cut into, for all the devices together.",
    "transfer": "How arrays reach a device: copied from pageable memory, staged through pinned "
    "blocks, pinned where they lie, or not moved at all (zero-copy).",
    "how": "How a chain's steps follow each other: enqueued ahead, with a wait after each, through "
    "the host's memory (roundtrip), or launched by the device.",
    "depth": "How many chunks may be in flight on each device. With 1, nothing overlaps.",
    "drive": "How the host hears that a command is done.",
    "batch": "How many repetitions each parent kernel enqueues.",
    "context": "Whether the devices of one platform share an OpenCL context.",
}
_RARE = ("depth", "drive")
_UNSET_LABELS = {"devices": "default", "drive": "threads", "how": "ahead"}


class _Unset(str):
    """Stands for None, which to a widget means that nothing is selected."""


UNSET = _Unset("auto")


def plain(value: Any) -> Any:
    return None if value is UNSET else value


def first_value(axis: Mapping[Any, Any]) -> Any:
    """Where the control for a grid's name starts: in the middle."""
    return list(axis.values())[len(axis) // 2]


def selector(name: str, axis: Mapping[Any, Any], tip: str) -> Any:
    """A slider if the labels are quantities, and otherwise a menu."""
    options = [(str(label), UNSET if value is None else value) for label, value in axis.items()]
    is_ordered = name != "devices" and all(
        value is None or numbers_in(label) for label, value in axis.items()
    )
    kind = ipywidgets.SelectionSlider if is_ordered else ipywidgets.Dropdown
    return kind(options=options, description=name, tooltip=tip, equals=_is_same)


def group(controls: list[Any]) -> Any:
    return ipywidgets.Box(controls).add_class("lab-group")


class Controls(dict[str, Any]):
    """Widgets by name. `changed` is called once for each move, however many others it moves."""

    def __init__(self, grid: Axes, start: Mapping[str, Any], changed: Callable[[], None]) -> None:
        self._grid, self._changed = grid, changed
        self._fixed = dict(start)  # the values that have no control
        self._lock = RLock()  # the dashboard's thread reads them while the reader moves them
        self._taken: set[str] = set()  # the plan's keywords that the work takes
        self._default_devices: object = "all"
        self._is_moving = self._is_policy_implied = self.shows_rare = False
        self.for_job, self.for_plan = group([]), group([])
        self._add(grid)

    @property
    def choice(self) -> Choice:
        """A plan's keyword that is left to the lab is not in it."""
        with self._lock:
            values = self._values
            labels = {name: self[name].label if name in self else None for name in values}
        return Choice(values, {n: labels[n] or str(label_of(values[n])) for n in values})

    def choices_along(self, name: str) -> list[Choice]:
        """One for each value of a control, with the others as they would then be."""
        now, choices = self.choice, []
        for label, option in self[name].options:
            following = self._following(name, plain(option))
            values = _given(now.values | following | {name: plain(option)})
            labels = now.labels | {other: str(value) for other, value in following.items()}
            choices.append(
                Choice(values, {n: labels[n] for n in values if n != name} | {name: label})
            )
        return choices

    @property
    def shown(self) -> list[str]:
        laid_out = [*self.for_job.children, *self.for_plan.children]
        return [each.description for each in laid_out if each.layout.display != "none"]

    def fit(self, work: Work | None) -> None:
        """Add the controls of the plan that this kind of work takes."""
        axes = _plan_axes(work)
        with self._lock:
            self._taken = set(axes)
            self._default_devices = "all" if work is None else plan_for(work, {}).devices
            self._add({name: axis for name, axis in axes.items() if name not in self})

    def apply(self, keywords: Mapping[str, Any]) -> None:
        """Move them as a fix says. Shares become the first device's alone, if that says all."""
        if isinstance(shares := keywords.get("share"), tuple) and len({*shares[1:]}) == 1:
            keywords = {**keywords, "share": shares[0]}
        with self._lock:
            self._move(keywords)
        self._changed()

    def lay_out(self) -> None:
        """A control that does not apply is hidden, unless it has a value."""
        values, applies = self._values, self._taken | set(self._grid)
        applies -= {"share"} if self._device_count(values.get("devices")) == 1 else set()
        applies -= {"policy", "chunks"} if values.get("how") == "device" else {"batch"}
        applies -= set() if self.shows_rare else set(_RARE) - set(self._grid)
        for name, control in self.items():
            control.layout.display = None if name in applies or name in values else "none"
        order = [name for name in dict.fromkeys([*_TIPS, *self]) if name in self]
        self.for_job.children = [self[name] for name in order if name not in PLAN_KEYWORDS]
        self.for_plan.children = [self[name] for name in order if name in PLAN_KEYWORDS]

    @property
    def _values(self) -> dict[str, Any]:
        values = {name: plain(control.value) for name, control in self.items()} | self._fixed
        return _given(values | ({"policy": None} if self._is_policy_implied else {}))

    def _add(self, axes: Axes) -> None:
        for name, axis in axes.items():
            self[name] = selector(name, axis, _TIPS.get(name, f"The job is made with this {name}."))
            self[name].observe(lambda _, name=name: self._moved(name), "index")
        self._move({name: self._fixed.pop(name, None) for name in axes})

    def _moved(self, name: str) -> None:
        with self._lock:
            if self._is_moving:
                return
            self._is_policy_implied &= name != "policy"
            self._move(self._following(name, plain(self[name].value)))
        self._changed()

    def _move(self, keywords: Mapping[str, Any]) -> None:
        """The policy's menu shows the policy in force, also when share or chunks implies it."""
        self._is_moving = True
        try:
            for name, value in keywords.items():
                self._set(name, value)
            self._is_policy_implied &= "policy" not in keywords
            values = self._values
            if "policy" in self and values.get("policy", "auto") == "auto":
                with suppress(LabError):  # the run will say what is wrong
                    implied = Plan(share=values.get("share"), chunks=values.get("chunks")).policy
                    self._set("policy", implied)
                    self._is_policy_implied = implied != "auto"
        finally:
            self._is_moving = False
        self.lay_out()

    def _following(self, name: str, value: Any) -> dict[str, Any]:
        """What else must change for a keyword to take a value."""
        plan = self._values | {name: value}
        if name == "policy" and value in (None, "auto"):
            return {"share": None, "chunks": None}
        if name == "how":
            return {"policy": None, "chunks": None} if value == "device" else {"batch": None}
        if plan.get("share") is not None:
            if name == "devices" and self._device_count(value) not in (2, None):
                return {"share": None}
            if plan.get("policy") not in (None, "auto", "static"):
                return {"share": None} if name == "policy" else {"policy": "static"}
        if callable(plan.get("policy")) and plan.get("chunks"):
            return {"chunks": None} if name == "policy" else {"policy": None}
        return {}

    def _device_count(self, devices: Any) -> int | None:
        """How many devices a selector names, or None if they are not on this machine."""
        with suppress(LabError):
            return len(selectors.devices(self._default_devices if devices is None else devices))
        return None

    def _set(self, name: str, value: Any) -> None:
        """A value that the control lacks is added to it."""
        if name not in self:
            self._fixed[name] = value
            return
        control, value = self[name], UNSET if value is None else value
        options, label = list(control.options), str(label_of(value))
        if _place_of(value, label, options) is None:
            options.append((_UNSET_LABELS.get(name, label) if value is UNSET else label, value))
            if isinstance(control, ipywidgets.SelectionSlider):
                options.sort(key=lambda option: _rank(*option))
            control.options = options
        control.index = _place_of(value, label, options)


def _plan_axes(work: Work | None) -> Axes:
    """The plan's keywords that this kind of work takes. None leaves one to the lab."""
    present = selectors.devices()
    choices = list(dict.fromkeys(device.kind for device in present))
    if any(device.kind == "cpu" and device.max_parts > 1 for device in present):
        choices.append("cpu/2")
    if "cpu" in choices and "gpu" in choices:
        choices.append("cpu+gpu")
    values: dict[str, list[Any]] = {
        "devices": [*choices, "pair"],
        "policy": [*CHOICES["policy"][1:]],
        "transfer": [*CHOICES["transfer"][1:]],
        "share": [step / 20 for step in range(21)],
        "chunks": [2**power for power in range(11)],
        "depth": [1, 2, 3, 4, 8],
        "drive": [*CHOICES["drive"][1:]],
        "how": [*CHOICES["how"][1:]],
    }
    if isinstance(work, Chain):
        names = list(values)
    elif not (isinstance(work, Job) and work.kernel.runs_whole):
        names = list(values)[:-1]
    else:
        names = ["devices", "transfer", "drive", "depth"]
    return {
        name: {_UNSET_LABELS.get(name, "auto"): None} | {value: value for value in values[name]}
        for name in names
    }


def _given(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: v for name, v in values.items() if v is not None or name not in PLAN_KEYWORDS}


def _place_of(value: Any, label: str, options: list[tuple[str, Any]]) -> int | None:
    """The index of the option with that value or, failing that, with that label."""
    by_value = (place for place, (_, option) in enumerate(options) if _is_same(option, value))
    by_label = (place for place, (own, _) in enumerate(options) if own == label)
    return next(by_value, next(by_label, None))


def _is_same(one: Any, other: Any) -> bool:
    if isinstance(one, float) and isinstance(other, float):
        return bool(np.isclose(one, other, rtol=1e-9, atol=0))  # as 0.3 and 3 * 0.1 are
    is_plain = all(isinstance(each, Real | str | tuple) for each in (one, other))
    return one is other or (is_plain and bool(np.all(one == other)))


def _rank(label: str, value: Any) -> tuple[float, ...]:
    return (-np.inf,) if value is UNSET else numbers_in(value) or numbers_in(label) or (np.inf,)
