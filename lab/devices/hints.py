"""Why a driver that seems to be here gives no device."""

import ctypes
import os
from collections.abc import Iterator
from ctypes.util import find_library
from pathlib import Path
from tempfile import TemporaryFile

from lab.devices import loader
from lab.devices.discovery import discover, undescribed

# Drivers that may be installed without being registered: their libraries' short and full names.
_LIBRARIES = {
    "NVIDIA": ("nvidia-opencl", "libnvidia-opencl.so.1"),
    "AMD": ("amdocl64", "libamdocl64.so"),
}


def hints() -> Iterator[str]:
    """About drivers that seem to be here, and give no device."""
    present = {device.driver for device in discover()}
    folders = loader.vendor_folders()
    registered = loader.registered()
    yield from undescribed
    for path, library in registered.items():
        if not library:
            yield f"{path} is empty or cannot be read, as when it links to a file that is gone."
            continue
        try:
            ctypes.CDLL(library)
        except OSError as error:
            yield f"{path} names a driver that does not load ({error}). Reinstall it."
    is_pocl_here = any("pocl" in Path(library).name for library in registered.values())
    if is_pocl_here and "PoCL" not in present and (why := _why_unwritable(cache := _pocl_cache())):
        yield (
            f"PoCL gives no device without a cache, and {cache} cannot be written ({why}). "
            "Set POCL_CACHE_DIR to a folder that can."
        )
    known = " ".join([*registered.values(), os.environ.get("OCL_ICD_FILENAMES", "")])
    for maker, (short, library) in _LIBRARIES.items():
        if folders and maker not in present and find_library(short):
            if short in known:
                yield f"{maker}'s driver finds no device. Is its kernel module loaded?"
            else:
                yield (
                    f"{maker}'s driver is installed, but not registered. Cure: "
                    f"mkdir -p {folders[0]}; echo {library} > {folders[0] / f'{short}.icd'}"
                )


def _pocl_cache() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "pocl", "kcache")
    return Path(os.environ.get("POCL_CACHE_DIR") or usual)


def _why_unwritable(folder: Path) -> str | None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with TemporaryFile(dir=folder):
            return None
    except OSError as error:
        return error.strerror
