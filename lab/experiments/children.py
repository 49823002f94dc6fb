"""Starting a Python process, for work that may crash, hang, or need a driver loaded otherwise."""

import os
import sys
from collections.abc import Callable
from typing import Any

_WINDOWS_FAULTS = 0x80000000  # there a crash gives a status from here up, such as 0xC0000005


def calling(function: Callable[..., object], *numbers: int, **variables: str) -> dict[str, Any]:
    """Keywords for `subprocess`: a child that makes one call."""
    name = function.__name__
    return running(f"from {function.__module__} import {name}; {name}(*{numbers})", **variables)


def running(program: str, **variables: str) -> dict[str, Any]:
    """Keywords for `subprocess`: a child that imports as this process does, and runs some code."""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **variables}
    return {"args": [sys.executable, "-c", program], "env": environment}


def crash_of(status: int) -> str | None:
    """How a process crashed, in words to follow "with", or None if it only exited."""
    if status < 0:
        return f"signal {-status}"
    return f"status {status:#X}".replace("0X", "0x") if status >= _WINDOWS_FAULTS else None
