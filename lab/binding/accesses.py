"""The table of what a job's kernel touches, in words."""

from collections.abc import Sequence
from fractions import Fraction

import pandas as pd

from lab.binding.binding import Binding, bind
from lab.binding.geometry import Geometry
from lab.binding.usage import Usage
from lab.compiler.patterns import Pattern, around
from lab.devices import selectors
from lab.devices.events import Phases
from lab.devices.guard import driver_calls
from lab.devices.pool import PROCESS_POOL
from lab.jobs.job import Job

_COLUMNS = ["access", "pattern", "moves", "origin", "reason", "line"]
_MOST_TOLD = 3  # patterns of one array


class _Unabridged(pd.DataFrame):  # type: ignore[misc]
    """pandas would cut off the patterns and the source lines, which are the point."""

    def __repr__(self) -> str:
        return str(self.to_string())

    def _repr_html_(self) -> str:
        with pd.option_context("display.max_colwidth", None):
            return str(super()._repr_html_())


@driver_calls()
def accesses_of(job: Job) -> pd.DataFrame:
    worker = PROCESS_POOL.worker(selectors.best_one(job.kernel.assembled.enqueues), Phases())
    binding = bind(job, [worker], Phases(), in_chain=True)
    rows = [_row(binding, usage) for usage in binding.usages]
    table = _Unabridged(rows, [each.name for each in binding.arguments], _COLUMNS)
    table.attrs["axis"] = binding.geometry.axis
    return table


def _row(binding: Binding, usage: Usage) -> list[str]:
    argument, uses = usage.argument, {"read": usage.reads, "written": usage.writes}
    told = {
        verb: _in_words(patterns, usage, binding.geometry)
        for verb, patterns in uses.items()
        if patterns
    }
    pattern = "; ".join(f"{verb}: {words}" for verb, words in told.items())
    if len(set(told.values())) == 1:
        pattern = min(told.values())
    if usage.is_sliced:
        moves = "in slices" if told else "never"
    elif usage.writes:
        moves = f"whole, merged by {usage.merge or 'comparison'}"
    else:
        moves = "whole"
    reason, line = usage.false_declaration or ("", "")
    if not (usage.is_sliced or reason):
        unknown = "it is an image" if argument.is_image else binding.unreadable
        reason, line = usage.footprint.why_whole if usage.footprint else (unknown, "")
    is_declared = usage.is_declared or (
        argument.is_declared and not (usage.false_declaration or usage.is_sliced)
    )
    origin = "declared" if is_declared else "inferred" if usage.footprint else "assumed"
    return [" and ".join(told) or "unused", pattern, moves, origin, reason, line]


def _in_words(patterns: Sequence[Pattern], usage: Usage, geometry: Geometry) -> str:
    words = list(
        dict.fromkeys(_one_in_words(each, usage, geometry) for each in _simplified(patterns))
    )
    more = [f"{len(words) - _MOST_TOLD} more"] * (len(words) > _MOST_TOLD)
    return ", and ".join([*words[:_MOST_TOLD], *more])


def _simplified(patterns: Sequence[Pattern]) -> list[Pattern]:
    """The patterns for a reader: a stencil's rows as one, and no extras for clamped edges."""
    found: list[Pattern] = []
    for new in sorted(patterns, key=lambda each: (not each.slope, each.slope, each.rows, each.low)):
        if any(old.slope and not new.slope and _is_edge(new, old) for old in found):
            continue
        old = found[-1] if found else None
        if (
            old
            and old.slope
            and (old.slope, old.rows) == (new.slope, new.rows)
            and new.low <= old.high
        ):
            found[-1] = old._replace(high=max(old.high, new.high), hull=around(old.hull, new.hull))
        else:
            found.append(new)
    return found


def _is_edge(fixed: Pattern, sloped: Pattern) -> bool:
    reach = sloped.high - sloped.low
    own = (sloped.slope * group + sloped.low for group in (fixed.groups[0], fixed.groups[1] - 1))
    return all(at - 2 * reach <= fixed.hull[0] and fixed.hull[1] <= at + 2 * reach for at in own)


def _one_in_words(pattern: Pattern, usage: Usage, geometry: Geometry) -> str:
    array = usage.argument.array
    row, slope = array.nbytes // len(array), abs(pattern.slope)
    if not slope:
        start, end = (edge // array.itemsize for edge in pattern.hull)
        if end - start == array.size:
            return "anywhere"
        return f"element {start}" if end - start == 1 else f"elements {start} to {end - 1}"
    each, who = Fraction(slope, geometry.group_size), "work-item"
    if each % array.itemsize:
        each, who = Fraction(slope), "work-group"
    unit, noun = (row, "row") if array.ndim > 1 and each % row == 0 else (array.itemsize, "element")
    words = f"{_count(each / unit, noun)} for each {who}"
    if (halo := -((slope - pattern.high + pattern.low) // unit)) > 0:
        words += f" plus {_count(halo, noun)} of halo"
    if pattern.rows > 1:
        words += f" in each of {pattern.rows} rows"
    return f"{words}, backwards" if pattern.slope < 0 else words


def _count(number: Fraction, noun: str) -> str:
    return f"{number} {noun}{'s' * (number > 1)}"
