"""Files: those that ship with the package, and writing one so that a failure loses nothing."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from lab.records.errors import trying_to

PACKAGE = Path(__file__).parent.parent
KERNELS = PACKAGE / "kernels"
NOTEBOOKS = PACKAGE / "notebooks"
RECORDINGS = NOTEBOOKS / "recordings"


@cache
def internal_source(name: str) -> str:
    """One of the lab's own files of OpenCL C."""
    return (KERNELS / "internal" / f"{name}.cl").read_text(encoding="utf-8")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a draft to write to, which takes the file's place once it is complete."""
    with trying_to("write", path):
        if path.exists() and not path.is_file():  # such as /dev/stdout
            yield path
            return
        target = path.resolve()  # so that a link stays a link
        with TemporaryDirectory(prefix=".draft-", dir=target.parent) as folder:
            draft = Path(folder, path.name)
            if target.exists():
                draft.touch()
                shutil.copymode(target, draft)
            yield draft
            with draft.open("rb+") as file:
                os.fsync(file.fileno())
            draft.replace(target)
