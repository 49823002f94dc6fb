"""Starting a Python process, for work that may crash, hang, or need a driver loaded otherwise."""

import os
import sys
from collections.abc import Callable
from typing import Any


def calling(function: Callable[..., object], *numbers: int, **variables: str) -> dict[str, Any]:
    """Keywords for `subprocess`: a child that imports as this process does, and makes one call."""
    name = function.__name__
    program = f"from {function.__module__} import {name}; {name}(*{numbers})"
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **variables}
    return {"args": [sys.executable, "-c", program], "env": environment}
