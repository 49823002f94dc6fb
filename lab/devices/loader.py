"""The drivers that the OpenCL loader knows, with the one from `pip install 'splitlab[cpu]'`."""

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

_VARIABLE = "OCL_ICD_VENDORS"
_has_asked = False  # the lab has asked the loader for its platforms


def vendor_folders() -> list[Path]:
    """Where drivers are registered, on Linux."""
    if sys.platform != "linux":
        return []
    if chosen := os.environ.get(_VARIABLE) or os.environ.get("OPENCL_VENDOR_PATH"):
        return [Path(chosen)]
    roots = ["/", sys.prefix] if Path(sys.prefix, "conda-meta").is_dir() else ["/"]
    return [Path(root, "etc/OpenCL/vendors") for root in roots]


def registered() -> dict[Path, str]:
    """The library that each registration file names, or "" if the file cannot be read."""
    libraries = {}
    for folder in vendor_folders():
        for path in [folder] if folder.suffix == ".icd" else sorted(folder.glob("*.icd")):
            libraries[path] = ""
            with suppress(OSError):
                libraries[path] = path.read_text(errors="replace").strip()
    return libraries


def has_loaded_a_driver() -> bool:
    """Whether this process has, through the lab or otherwise."""
    for library in () if _has_asked else filter(None, registered().values()):
        with suppress(OSError):
            return bool(ctypes.CDLL(library, os.RTLD_NOLOAD))
    return _has_asked


@contextmanager
def wheel_driver_registered() -> Iterator[None]:
    """Intel's wheel registers a path that exists nowhere. The loader reads one folder, once, so it
    is shown a temporary one with that driver beside all the others.
    """
    global _has_asked
    _has_asked = True
    library = Path(sys.prefix, "lib/libintelocl.so")
    if os.environ.get(_VARIABLE) or not library.exists():
        yield
        return
    with TemporaryDirectory() as folder:
        for number, each in enumerate(filter(None, [*registered().values(), str(library)])):
            Path(folder, f"{number}.icd").write_text(f"{each}\n")
        os.environ[_VARIABLE] = folder
        try:
            yield
        finally:
            del os.environ[_VARIABLE]
