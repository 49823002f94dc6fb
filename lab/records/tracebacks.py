"""Tracebacks with the user's own frames alone."""

import os
import runpy
import sys
import sysconfig
from functools import cache
from pathlib import Path
from traceback import FrameSummary, TracebackException

from lab.records.files import PACKAGE

_RUNNERS = ("<frozen runpy>", runpy.__file__)
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))


def without_own_frames(error: BaseException) -> TracebackException:
    pending = [report := TracebackException.from_exception(error)]
    while pending:
        each = pending.pop()
        each.stack[:] = [frame for frame in each.stack if not _is_own(frame)]
        pending += filter(None, (each.__cause__, each.__context__, *(each.exceptions or ())))
    return report


def _is_own(frame: FrameSummary) -> bool:
    return Path(frame.filename).is_relative_to(PACKAGE) or frame.filename in _RUNNERS


def is_a_librarys(file: str) -> bool:
    return file.startswith("<") or any(map(_holds_libraries, Path(file).parents))


@cache
def _holds_libraries(folder: Path) -> bool:
    is_usual = folder == _STANDARD_LIBRARY or folder.name in ("site-packages", "dist-packages")
    # The first of sys.path is usually the user's own folder, but not in a notebook.
    searched = [*sys.path[1:], *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    return is_usual or (str(folder) in searched and any(folder.glob("*.dist-info")))


def for_a_notebook(error: BaseException) -> list[str]:
    """The lines that led to it, those of a hook or policy that caused it, and its message."""
    report, lines = without_own_frames(error), []
    cells = sys.modules["IPython"].get_ipython().compile
    for frame in [*report.stack, *(report.__cause__.stack if report.__cause__ else ())]:
        cell = cells.format_code_name(frame.filename)
        if cell or not is_a_librarys(frame.filename):
            where = " ".join(cell) if cell else frame.filename
            inside = f", in {frame.name}" * (frame.name != "<module>")
            lines.append(f"{where}, line {frame.lineno}{inside}\n    {frame.line}")
    return [*lines, f"\x1b[31m{type(error).__name__}\x1b[0m: {error}"]
