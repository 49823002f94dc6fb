"""Capturing a whole program: a Python script or module in this process, or any executable."""

import os
import runpy
import shutil
import sys
import threading
from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from lab.records.errors import LabError, trying_to
from lab.records.tracebacks import without_own_frames
from lab.results.capture import Capture, Names, Program, capture

_INTERRUPTED = 130


def capture_program(
    command: Sequence[str],
    jobs: bool,
    snapshot_limit: int | str,
    kernels: Names,
    apply: Path | None,
) -> Capture:
    """`command` may start with "-m" and a module."""
    program, *arguments = command
    if apply:  # the layer takes variants only in a process of the program's own
        return Program(command).capture(jobs, apply, snapshot_limit=snapshot_limit, kernels=kernels)
    if program == "-m":
        sys.path.insert(0, os.getcwd())
        if not arguments or not find_spec(arguments[0].partition(".")[0] or "?"):
            raise LabError(
                f"-m needs a module that can be imported, not {' '.join(arguments[:1])!r}."
            )
        title, sys.argv = arguments[0], arguments
        run = partial(runpy.run_module, title, run_name="__main__", alter_sys=True)
    elif _is_python(path := _found(program)):
        sys.path.insert(0, str(path.resolve().parent))
        title, sys.argv = path.name, [str(path), *arguments]
        run = partial(runpy.run_path, str(path), run_name="__main__")
    else:
        return Program(command).capture(jobs, snapshot_limit=snapshot_limit, kernels=kernels)
    with capture(title, jobs, snapshot_limit, kernels) as captured:
        captured.status = _status_of(run)
    return captured


def _found(program: str) -> Path:
    if not (path := program if Path(program).is_file() else shutil.which(program)):
        raise LabError(f"There is no file {program}.")
    return Path(path)


def _is_python(path: Path) -> bool:
    with trying_to("read", path), path.open("rb") as file:
        head = file.readline(512)
    is_executable = os.access(path, os.X_OK)
    if head.startswith(b"\x7fELF"):
        if not is_executable:
            raise LabError(f"{path} may not be run. Allow it with chmod +x.")
        return False
    names_python = head.startswith(b"#!") and b"python" in head
    return path.suffix.lower() == ".py" or names_python or not head.startswith(b"#!")


def _status_of(run: Callable[[], object]) -> int:
    """Run a script and return its exit status. A traceback shows none of the lab's frames."""
    try:
        run()
        status = 0
    except SystemExit as request:
        if not isinstance(request.code, int | None):
            print(request.code, file=sys.stderr)
        status = request.code if isinstance(request.code, int) else int(request.code is not None)
    except BaseException as error:
        print(*without_own_frames(error).format(), sep="", end="", file=sys.stderr)
        status = _INTERRUPTED if isinstance(error, KeyboardInterrupt) else 1
    threading._shutdown()  # type: ignore[attr-defined]  # its threads and pools are part of it
    return status
