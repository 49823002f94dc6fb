"""Where the files that ship with the package are."""

from functools import cache
from pathlib import Path

PACKAGE = Path(__file__).parent.parent
KERNELS = PACKAGE / "kernels"
NOTEBOOKS = PACKAGE / "notebooks"
RECORDINGS = NOTEBOOKS / "recordings"


@cache
def internal_source(name: str) -> str:
    """One of the lab's own files of OpenCL C."""
    return (KERNELS / "internal" / f"{name}.cl").read_text(encoding="utf-8")
