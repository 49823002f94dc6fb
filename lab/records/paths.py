"""Where the files that ship with the package are."""

from pathlib import Path

_PACKAGE = Path(__file__).parent.parent
KERNELS = _PACKAGE / "kernels"
NOTEBOOKS = _PACKAGE / "notebooks"
RECORDINGS = NOTEBOOKS / "recordings"
