"""Every way in which the lab says no."""

from collections.abc import Iterable


class LabError(Exception):
    """A refusal that says what was wrong and what to do."""


class BuildError(LabError):
    """A device's compiler rejected the kernel."""


class SplitError(LabError):
    """The job cannot be split across devices and still give the right answer."""


class WrongResult(LabError):
    """`verify` found an output that differs from what was expected."""


class RunError(LabError):
    """A run ended early: a hook, the policy or a device failed."""


class RunTimeout(RunError, TimeoutError):
    """A run outlasted its `timeout`."""


class Stopped(RunError):
    """The user pressed Stop."""


def listed(names: Iterable[object]) -> str:
    """The choices, as they appear in a message."""
    return ", ".join(map(repr, names))
