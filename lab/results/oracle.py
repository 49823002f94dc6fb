"""Holding a replay against what the captured program's own launches gave."""

from collections.abc import Iterable
from contextlib import suppress
from itertools import cycle, islice
from typing import Any

import numpy as np

from lab.binding.arguments import Overlap
from lab.binding.binding import Binding
from lab.devices import selectors
from lab.engine.run import prepare, run_work
from lab.jobs.recorded import Piece, Recorded
from lab.jobs.scratch import Scratch
from lab.jobs.work import Chain, Work, array_at, jobs_of, record_of
from lab.memory.elements import as_bytes
from lab.memory.mismatch import Tolerance, find_mismatch
from lab.records import progress
from lab.records.errors import WrongResult
from lab.records.plan import Plan

DRIFTED = (
    "Each launch by itself gives what it gave in the program, but the chain's final arrays differ "
    "from the program's: {}. Rounding may have grown from step to step."
)
REORDERED = (
    "The final arrays differ from the program's, as they may: what {} writes depends on the order "
    "of its atomics. The other launches give what they gave in the program."
)


def first_run_doubt(chain: Chain, plan: Plan, was_unchanged: bool) -> str:
    """After a captured chain's first run: raise `WrongResult` if it is not the program's.

    If the inputs were not the program's, a copy of the chain is run on those.
    """
    recorded = chain.recorded
    assert recorded
    with progress.shown("run"):
        if not was_unchanged:
            progress.tell("checking the replay on the program's own data")
            run_work(chain := _as_captured(chain, recorded), one_by_one(plan))
        doubt = doubt_about(chain, recorded, plan, Tolerance())
    recorded.is_confirmed = True
    return doubt


def needs_checking(work: Work) -> tuple[bool, bool]:
    """Whether it is a captured chain that has not been checked, and if its inputs are unchanged."""
    recorded = work.recorded if isinstance(work, Chain) else None
    is_due = bool(recorded and recorded.outputs and not recorded.is_confirmed)
    return is_due, is_due and record_of(work) is not None


def doubt_about(work: Work, recorded: Recorded, plan: Plan, tolerance: Tolerance) -> str:
    """For work that has run. It is empty if the arrays hold what the program's did.

    Otherwise the steps are run again one by one, each on the program's data, and the first that
    differs raises `WrongResult`. If none does, the sentence says what else may be the cause.
    """
    if not (final := _difference(work, recorded.outputs, tolerance)):
        return ""
    copy, plainly, reordered = _as_captured(work, recorded), one_by_one(plan), ""
    jobs, device = cycle(jobs_of(copy)), selectors.devices(plainly.devices)[0]
    for step in recorded.steps:
        title, own = step.title or "an upload, a fill or a copy", list(islice(jobs, step.jobs))
        progress.tell(f"looking for the first launch that differs, at {title}")
        if not reordered and (found := _difference(copy, step.before, tolerance)):
            raise WrongResult(
                f"The replay is not the program's from {title} on. Before it, something that the "
                f"capture did not see had changed its data: {found}."
            )
        _put(copy, step.before)
        run_work(Chain(own), plainly)
        binding = None
        if _difference(copy, step.after, tolerance):
            with suppress(Overlap):
                binding = prepare(own[len(own) // 2], plainly) if len(own) == 1 else None
            if binding and binding.depends_on_order:
                reordered = reordered or binding.name
            elif found := _difference(copy, step.after, tolerance, binding):
                raise WrongResult(
                    f"The replay is not the program's from {title} on, even unsplit on "
                    f"{device.name} ({device.driver}): {found}. {recorded.possible_causes}"
                )
        _put(copy, step.after)
    return REORDERED.format(reordered) if reordered else DRIFTED.format(final)


def one_by_one(plan: Plan) -> Plan:
    """The plan that runs a chain's jobs whole, on the first of a plan's devices."""
    first = selectors.devices(plan.devices)[0].physical
    return Plan(devices=first, policy="static", how="wait", transfer="copy", timeout=plan.timeout)


def _as_captured(work: Work, recorded: Recorded) -> Any:
    _put(copy := Scratch(work, as_arrays=True).work, recorded.inputs)
    return copy


def _put(work: Work, pieces: Iterable[Piece]) -> None:
    for piece in pieces:
        as_bytes(array_at(work, piece))[piece.start : piece.start + piece.data.size] = piece.data


def _difference(
    work: Work, pieces: Iterable[Piece], tolerance: Tolerance, binding: Binding | None = None
) -> str:
    """The first, in words. A binding knows better which type an array's bytes have."""
    arguments = {i: each for each in (binding.arguments if binding else ()) for i in each.positions}
    for piece in pieces:
        array, argument = array_at(work, piece), arguments.get(piece.position)
        element = binding.compared_as(argument) if binding and argument else array.dtype
        first, end = (
            -(-piece.start // element.itemsize),
            (piece.start + piece.data.size) // element.itemsize,
        )
        start, stop = first * element.itemsize, end * element.itemsize
        got, wanted = as_bytes(array)[start:stop], piece.data[start - piece.start :][: stop - start]
        if start < stop and not np.array_equal(got, wanted):
            got, wanted = got.view(element), wanted.view(element)
            if mismatch := find_mismatch(got, wanted, element, tolerance):
                (index,), title = mismatch.first, jobs_of(work)[piece.job].kernel.title
                return (
                    f"{mismatch.wrong} elements of argument {piece.position} of {title} differ, "
                    f"and element {first + index} is {got[index]!s}, not {wanted[index]!s}"
                )
    return ""
