"""Grids: names mapped to lists or to dicts of labelled values, or else a list of points."""

import inspect
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import fields
from itertools import islice, product
from typing import Any, NamedTuple

import numpy as np

from lab.devices.discovery import Devices
from lab.experiments.variants import Edits, is_edit
from lab.jobs.work import Work
from lab.records.errors import LabError, message_of
from lab.records.plan import Plan

Grid = Mapping[str, Iterable[Any] | Mapping[Any, Any]]
Points = Iterable[Mapping[str, Any]]
Maker = Work | Callable[..., Work]
Where = Callable[[dict[str, Any]], object]

PLAN_KEYWORDS = frozenset(field.name for field in fields(Plan))
MOST_POINTS, MOST_SEARCHED = 10_000, 200_000
_MOST_COMBINATIONS = 10**7  # `where` needs about ten seconds for them
_FOR_JOB, _FOR_PLAN = "job.", "plan."


class Setting(NamedTuple):
    """A point. Its labels and `for_job` are by the grid's own names."""

    labels: dict[str, Any]
    plan: dict[str, Any]
    for_job: dict[str, Any]
    edits: Edits = ()

    @property
    def parameters(self) -> dict[str, Any]:
        """What the function that makes the job is called with."""
        return {name.removeprefix(_FOR_JOB): value for name, value in self.for_job.items()}

    def make(self, job: Maker) -> Work:
        """Make the point's job, without its edits."""
        return job(**self.parameters) if callable(job) else job


def labelled(grid: Grid) -> dict[str, dict[Any, Any]]:
    """Each name's values, by labels that a table and a file can hold."""
    if not isinstance(grid, Mapping):
        raise LabError("A grid maps names to lists: {'share': [0.2, 0.5, 0.8]}.")
    axes = {}
    for name, values in grid.items():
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


def settings(
    job: Maker, grid: Grid | Points, plan: Mapping[str, Any], where: Where | None, most: int
) -> list[Setting]:
    """The legal points, in the grid's order."""
    if not (where is None or callable(where)):
        raise LabError("where= is a function of a point's dict, which is true if it is legal.")
    points = _product(grid) if isinstance(grid, Mapping) else _listed(grid)
    legal = list(islice((p for p in points if not where or _is_legal(where, p[1])), most + 1))
    if where and not legal:
        raise LabError("where= is true of no point of the grid.")
    if not 0 < len(legal) <= most:
        count = f"over {most}" if legal else 0
        more = " Leave some out with where=, or search with trials=." * (len(legal) > MOST_POINTS)
        raise LabError(f"The grid has {count} points. A sweep takes 1 to {most}.{more}")
    names = dict.fromkeys(name for labels, _ in legal for name in labels)
    goes_to = {name: destination(job, name) for name in names}
    return [setting_of(labels, values, goes_to, plan) for labels, values in legal]


def setting_of(
    labels: dict[str, Any],
    values: Mapping[str, Any],
    goes_to: Mapping[str, str],
    plan: Mapping[str, Any],
) -> Setting:
    def part(where: str) -> dict[str, Any]:
        return {name: value for name, value in values.items() if goes_to[name] == where}

    own = {name.removeprefix(_FOR_PLAN): value for name, value in part("plan").items()}
    return Setting(labels, {**plan, **own}, part("function"), tuple(part("edit").items()))


def label_of(value: Any) -> Any:
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, Devices):
        return "+".join(value.labels)
    return getattr(value, "__name__", None) or getattr(value, "name", None) or str(value)


def _product(grid: Grid) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    """Each point's labels and values."""
    axes = labelled(grid)
    if (count := math.prod(map(len, axes.values()))) > _MOST_COMBINATIONS:
        raise LabError(
            f"The grid has {count:,} combinations, which are too many to go through. "
            "Give a list of the points that you want."
        )
    labels, values = product(*axes.values()), product(*(each.values() for each in axes.values()))
    for own_labels, own_values in zip(labels, values, strict=True) if axes else ():
        yield dict(zip(axes, own_labels, strict=True)), dict(zip(axes, own_values, strict=True))


def _listed(points: Points) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    seen = set()
    for point in points if isinstance(points, Iterable) else [points]:
        if not (isinstance(point, Mapping) and point):
            raise LabError(
                "A grid maps names to lists, as in {'share': [0.2, 0.8]}, or is a list of points, "
                "as in [{'share': 0.2}, {'share': 0.8}]."
            )
        labels = {name: label_of(value) for name, value in point.items()}
        if (place := frozenset(labels.items())) in seen:
            raise LabError(f"The list has two points with the labels {labels}.")
        seen.add(place)
        yield labels, dict(point)


def _is_legal(where: Where, values: dict[str, Any]) -> bool:
    try:
        return bool(where(dict(values)))
    except Exception as error:
        raise LabError(f"where= failed on {values}: {message_of(error)}") from error


def destination(job: Maker, name: str) -> str:
    """Where a grid's name goes: to the "plan", to an "edit" of the job, or to its "function"."""
    if not isinstance(name, str):
        raise LabError(f"A grid's names are strings, and {name!r} is not one.")
    if name.startswith(_FOR_PLAN):
        Plan.from_keywords({name.removeprefix(_FOR_PLAN): None})
        return "plan"
    parameters = inspect.signature(job).parameters if callable(job) else {}
    if name in PLAN_KEYWORDS:
        if name in parameters:
            warnings.warn(
                f"{name!r} goes to the plan, and not to your function's parameter of that name. "
                f"Write '{_FOR_JOB}{name}' for the function's, or '{_FOR_PLAN}{name}'.",
                stacklevel=6,
            )
        return "plan"
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    if is_edit(name) and not (name in parameters or takes_any):
        return "edit"
    if not callable(job):
        raise LabError(
            f"{name!r} is not a plan keyword, so it goes to the job. "
            "Pass a function that takes it and makes the job."
        )
    return "function"
