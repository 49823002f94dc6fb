"""Every way in which the lab says no."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any


class LabError(Exception):
    """A refusal that says what was wrong and what to do."""

    def _render_traceback_(self) -> list[str]:
        """What IPython shows in place of the whole traceback."""
        from lab.records.tracebacks import for_a_notebook

        return for_a_notebook(self)


class BuildError(LabError):
    """A device's compiler rejected the kernel."""


class SplitError(LabError):
    """The job cannot be split across devices and still give the right answer."""


class MergeConflict(SplitError):
    """Two devices changed the same element, and nothing says how their values combine."""


class WrongResult(LabError):
    """`verify` found an output that differs from what was expected."""

    mismatch = ""  # the message without its guess at the cause


class RunError(LabError):
    """A run ended early: a hook, the policy or a device failed.

    timeline: the run as far as it got.
    written: the ranges of work-items, as (start, end), whose `rows` outputs are complete.
    partly_written: those that were in flight. No other range was touched.

    For a list the ranges count jobs, and for a chain they count steps.
    """

    timeline: Any = None
    written: Sequence[tuple[int, int]] = ()
    partly_written: Sequence[tuple[int, int]] = ()


class RunTimeout(RunError, TimeoutError):
    """A run outlasted its `timeout`."""


class Stopped(RunError):
    """The user pressed Stop."""


def listed(names: Iterable[object]) -> str:
    """The choices, as they appear in a message."""
    return ", ".join(map(repr, names))


def message_of(error: BaseException) -> str:
    """The lab's own errors speak for themselves; any other goes with its type."""
    return str(error) if isinstance(error, LabError) else f"{type(error).__name__}: {error}"


@contextmanager
def trying_to(verb: str, path: object) -> Iterator[None]:
    """Around the reading or writing of a file."""
    try:
        yield
    except OSError as error:
        raise LabError(f"Cannot {verb} {path}: {error.strerror}.") from error
