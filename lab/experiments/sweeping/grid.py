"""Grids: names mapped to lists, or to dicts of labelled values."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from lab.devices.discovery import Devices
from lab.jobs.work import Work
from lab.records.errors import LabError
from lab.records.plan import Plan

Grid = Mapping[str, Iterable[Any] | Mapping[Any, Any]]
Maker = Work | Callable[..., Work]

PLAN_KEYWORDS = frozenset(field.name for field in fields(Plan))
MOST_POINTS = 10_000


class Setting(NamedTuple):
    labels: dict[str, Any]
    plan: dict[str, Any]
    for_job: dict[str, Any]


def labelled(job: Maker, grid: Grid) -> dict[str, dict[Any, Any]]:
    """Each name's values, by labels that a table and a file can hold."""
    if not isinstance(grid, Mapping):
        raise LabError("A grid maps names to lists: {'share': [0.2, 0.5, 0.8]}.")
    axes = {}
    for name, values in grid.items():
        if name not in PLAN_KEYWORDS and not callable(job):
            raise LabError(
                f"{name!r} is not a plan keyword, so it goes to the job. "
                "Pass a function that takes it and makes the job."
            )
        if isinstance(values, str) or not isinstance(values, Iterable):
            raise LabError(f"The grid gives {values!r} for {name!r}. Give a list of values.")
        pairs = list(values.items() if isinstance(values, Mapping) else ((v, v) for v in values))
        axes[name] = {label_of(label): value for label, value in pairs}
        if not pairs or len(axes[name]) < len(pairs):
            raise LabError(
                f"The grid needs one or more values with distinct labels for {name!r}. "
                "A dict gives labels of your own: {'first': ..., 'second': ...}."
            )
    return axes


def settings(job: Maker, grid: Grid, plan: Mapping[str, Any]) -> list[Setting]:
    axes = labelled(job, grid)
    count = math.prod(map(len, axes.values())) if axes else 0
    if not 0 < count <= MOST_POINTS:
        raise LabError(f"The grid has {count} points. A sweep takes 1 to {MOST_POINTS}.")
    found = []
    for labels in product(*axes.values()):
        place = dict(zip(axes, labels, strict=True))
        values = {name: axes[name][label] for name, label in place.items()}
        moved = {name: values.pop(name) for name in PLAN_KEYWORDS & set(values)}
        found.append(Setting(place, {**plan, **moved}, values))
    return found


def label_of(value: Any) -> Any:
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, Devices):
        return "+".join(value.labels)
    return getattr(value, "__name__", None) or getattr(value, "name", None) or str(value)
