"""Whether a program reads back the same data with its variants as without them."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from lab.capture.journal import ReadBack
from lab.capture.replay import Replay
from lab.memory.mismatch import Tolerance, find_mismatch
from lab.records.launches import Copy, Launch, View
from lab.records.units import counted


def compare_reads(
    replay: Replay,
    original: Sequence[ReadBack],
    tuned: Sequence[ReadBack],
    rerun: Callable[[], Sequence[ReadBack]],
    tolerance: Tolerance,
) -> tuple[bool, str]:
    """Whether nothing speaks against the variants, and a sentence that says what was found.

    rerun: gives the reads of another run without them. A read that differs there proves nothing.
    """
    rerun, unsure = cache(rerun), 0

    def difference(number: int, others: Sequence[ReadBack]) -> str | None:
        """Empty if there is none, and None if that cannot be told."""
        if number >= min(len(original), len(others)):
            return (
                ""
                if len(original) == len(others)
                else f"there are {len(others)} reads, and not {len(original)}"
            )
        ours, theirs = original[number], others[number]
        if ours.view.box != theirs.view.box:
            return f"read {number + 1} is of other bytes"
        if ours.digest and ours.digest == theirs.digest:
            return ""
        if ours.data is None or theirs.data is None:
            return None
        element = _element_of(replay, ours)
        wanted, got = ours.data.view(element), theirs.data.view(element)
        if not (mismatch := find_mismatch(got, wanted, element, tolerance)):
            return ""
        (at,) = mismatch.first
        return (
            f"{mismatch.wrong} of the {mismatch.total} elements of read {number + 1} differ, and "
            f"element {at} is {got[at]!s}, not {wanted[at]!s}"
        )

    for number in range(len(original) + 1):
        found = difference(number, tuned)
        if found and difference(number, rerun()) == "":
            return False, f"With the variants, the program reads back other data: {found}."
        unsure += found != "" and number < len(original)
    if not original:
        return True, "The lab saw the program read nothing back, so it checked only the launches."
    reads = counted(len(original), "read")
    if not unsure:
        return True, f"The program reads back the same data with the variants ({reads})."
    return True, (
        f"Of the program's {reads}, {unsure} could not be compared, because the data was not kept "
        "or varies from run to run. Any others are the same with the variants."
    )


def _element_of(replay: Replay, read: ReadBack) -> np.dtype[Any]:
    """The type that the last kernel to use those bytes gave them. Unknown bytes must be equal."""
    view = read.view
    for step in reversed(replay.steps.steps[: read.steps]):
        if isinstance(step, Copy) and step.target.buffer == view.buffer:
            view = step.source
        for position, arg in enumerate(step.args if isinstance(step, Launch) else ()):
            if (
                isinstance(arg, View)
                and arg.buffer == view.buffer
                and arg.start < view.end
                and view.start < arg.end
            ):
                element = replay.element_of(step, position)  # type: ignore[arg-type]
                is_whole = not (
                    read.view.box.size % element.itemsize
                    or (view.start - arg.start) % element.itemsize
                )
                return element if is_whole else np.dtype("u1")
    return np.dtype("u1")
