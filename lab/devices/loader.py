"""Telling the OpenCL loader of the CPU driver that `pip install 'splitlab[cpu]'` brings."""

import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

_VARIABLE = "OCL_ICD_VENDORS"


def vendor_folders() -> list[Path]:
    """Where drivers are registered, on Linux."""
    if sys.platform != "linux":
        return []
    if chosen := os.environ.get(_VARIABLE):
        return [Path(chosen)]
    roots = ["/", sys.prefix] if Path(sys.prefix, "conda-meta").is_dir() else ["/"]
    return [Path(root, "etc/OpenCL/vendors") for root in roots]


@contextmanager
def wheel_driver_registered() -> Iterator[None]:
    """Intel's wheel registers a path that exists nowhere. The loader reads one folder, once, so it
    is shown a temporary one with that driver beside all the others.
    """
    library = Path(sys.prefix, "lib/libintelocl.so")
    if _VARIABLE in os.environ or not library.exists():
        yield
        return
    with TemporaryDirectory() as folder:
        files = [path for each in vendor_folders() for path in sorted(each.glob("*.icd"))]
        for number, path in enumerate(files):
            shutil.copyfile(path, Path(folder, f"{number}.icd"))
        Path(folder, "wheel.icd").write_text(f"{library}\n")
        os.environ[_VARIABLE] = folder
        try:
            yield
        finally:
            del os.environ[_VARIABLE]
