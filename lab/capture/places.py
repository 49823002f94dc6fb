"""Finding the line of the user's own code that led to a call."""

import sys
import threading
from contextlib import suppress
from pathlib import Path
from types import CodeType, FrameType

from lab.records.files import PACKAGE
from lab.records.tracebacks import is_a_librarys


class Places:
    """A cache of places. It keeps each code object alive, so that no other can reuse its id.

    by_id: the places by their addresses, which is how the layer records them.
    threads: the names of the threads that have been seen, by the system's ids.
    """

    def __init__(self) -> None:
        self._code: list[CodeType] = []
        self.by_id, self.threads = dict[int, str](), dict[int, str]()
        self._known: dict[int, dict[int, str] | None] = {}  # by instruction; None for a library

    def here(self) -> str:
        """Such as "solver.py:12", or nothing on a thread that runs only libraries' code."""
        frame: FrameType | None = sys._getframe().f_back
        while frame:
            try:
                lines = self._known[id(frame.f_code)]
            except KeyError:
                self._code.append(frame.f_code)
                lines = self._known[id(frame.f_code)] = {} if _is_users(frame) else None
            if lines is not None:
                return lines.get(frame.f_lasti) or lines.setdefault(frame.f_lasti, self._new(frame))
            frame = frame.f_back
        return ""

    def _new(self, frame: FrameType) -> str:
        self.threads[threading.get_native_id()] = threading.current_thread().name
        place = _spelled(frame)
        return self.by_id.setdefault(id(place), place)


def _is_users(frame: FrameType) -> bool:
    name = frame.f_code.co_filename
    if Path(name).is_relative_to(PACKAGE):
        return False
    if frame.f_globals.get("__name__") == "__main__":
        return True
    return not is_a_librarys(name)


def _spelled(frame: FrameType) -> str:
    path = Path(frame.f_code.co_filename)
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    if cell := shell and shell.compile.format_code_name(frame.f_code.co_filename):
        return f"{cell[1]}:{frame.f_lineno}"
    with suppress(OSError, ValueError):
        path = path.relative_to(Path.cwd())
    return f"{path}:{frame.f_lineno}"
