"""Where the files that ship with the package are."""

from pathlib import Path

PACKAGE = Path(__file__).parent.parent
KERNELS = PACKAGE / "kernels"
NOTEBOOKS = PACKAGE / "notebooks"
RECORDINGS = NOTEBOOKS / "recordings"
