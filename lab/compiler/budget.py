"""A limit on the work of finding what a kernel touches.

The work is counted in steps and not in seconds, so a kernel is read the same way on any machine.
Once the budget is spent, every question gets its safe answer: a value is unknown, a bound is the
widest one, and an access may be anywhere.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from math import inf

from lab.devices.guard import checkpoint

STEPS = 40_000  # about a fifth of a second
_CHECK_EVERY = 256  # calls


class _Budget(threading.local):
    left, calls = inf, 0


_budget = _Budget()


@contextmanager
def limited() -> Iterator[None]:
    outer, _budget.left = _budget.left, STEPS
    try:
        yield
    finally:
        _budget.left = outer


@contextmanager
def half_of_the_rest() -> Iterator[None]:
    """So that one hard access leaves something for the easy ones after it."""
    _budget.left = kept = _budget.left / 2
    try:
        yield
    finally:
        _budget.left = max(_budget.left, 0) + kept


def affords(steps: int = 1) -> bool:
    """Spend some steps, and say whether there were any left. Ctrl-C and timeouts act here."""
    budget = _budget
    budget.left -= steps
    budget.calls += 1
    if not budget.calls % _CHECK_EVERY:
        checkpoint()
    return budget.left > 0
