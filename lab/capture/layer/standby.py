"""Having the layer stand by in the lab's own process, so that a capture can see every library.

A loader reads OPENCL_LAYERS once, at its first use, so this is done when the lab is imported.
"""

import ctypes
import os
import re
import subprocess
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

from lab.capture.layer.building import built_layer
from lab.devices import loader
from lab.records.errors import LabError

SWITCH = "SPLITLAB_LAYER"  # with the value 0, only a program that the lab starts gets the layer
_OURS = re.compile(r"splitlab/layer-\w+\.so$")
_LOADER = "libOpenCL.so.1"
_path: list[Path] = []


def stand_by() -> None:
    is_wanted = os.environ.get(SWITCH) != "0" and "SPLITLAB_LOG" not in os.environ
    if sys.platform == "linux" and is_wanted and not loader.has_loaded_a_driver():
        with suppress(LabError):  # a capture then watches pyopencl alone
            _path[:] = [built_layer()]
            os.environ.update(
                OPENCL_LAYERS=layers_with(_path[0]), SPLITLAB_PROCESS=str(os.getpid())
            )


def layers_with(layer: Path) -> str:
    """The user's own layers, and this one."""
    others = filter(None, os.environ.get("OPENCL_LAYERS", "").split(os.pathsep))
    return os.pathsep.join([*(each for each in others if not _OURS.search(each)), str(layer)])


def layer_in_process() -> ctypes.CDLL | None:
    """The layer, if a loader has taken it, or if pyopencl's is sure to."""
    if not _path or os.environ.get("SPLITLAB_PROCESS") != str(os.getpid()):
        return None
    layer = _library(_path[0])
    is_listed = str(_path[0]) in os.environ.get("OPENCL_LAYERS", "")
    is_sure = layer.splitlab_is_installed() or (is_listed and not any(map(_is_driver, _loaded())))
    return layer if is_sure and _honours_layers() else None


@cache
def _library(path: Path) -> ctypes.CDLL:
    layer, text = ctypes.CDLL(str(path)), ctypes.c_char_p
    # These two keep the interpreter's lock, under which the layer reads what they set.
    start = ctypes.PYFUNCTYPE(ctypes.c_uint32, text, ctypes.c_uint64, text, ctypes.py_object)
    vars(layer)["splitlab_start"] = start(("splitlab_start", layer))
    vars(layer)["splitlab_stop"] = ctypes.PYFUNCTYPE(ctypes.c_bool)(("splitlab_stop", layer))
    layer.splitlab_is_installed.restype = ctypes.c_bool
    layer.splitlab_note_source.argtypes = ctypes.c_void_p, text
    return layer


def _loaded() -> set[str]:
    return set(
        re.findall(r"/\S*\.so[\d.]*$", Path("/proc/self/maps").read_text(errors="replace"), re.M)
    )


@cache
def _is_driver(library: str) -> bool:
    with suppress(OSError):
        return hasattr(ctypes.CDLL(library, os.RTLD_NOLOAD), "clIcdGetPlatformIDsKHR")
    return False


@cache
def _honours_layers() -> bool:
    return bool(loaders := loaded_loaders()) and all(map(_takes_layers, loaders))


def loaded_loaders() -> list[Path]:
    return sorted(Path(each) for each in _loaded() if Path(each).name.startswith("libOpenCL"))


def _takes_layers(library: Path) -> bool:
    return b"OPENCL_LAYERS" in library.read_bytes()


def lent_loader(folder: Path) -> dict[str, str]:
    """Variables that give a program pyopencl's loader, if the system's ignores layers.

    The CUDA toolkit's does, and is found first wherever it is installed.
    """
    asking = {**os.environ, "LD_PRELOAD": _LOADER, "LD_TRACE_LOADED_OBJECTS": "1"}
    libraries = subprocess.run(["/bin/sh", "-c", ""], env=asking, capture_output=True).stdout
    usual = re.search(rf"{_LOADER} => (.*) \(0x", os.fsdecode(libraries))
    own = next(filter(_takes_layers, loaded_loaders()), None)
    if not (usual and own) or _takes_layers(Path(usual[1])):
        return {}
    for name in _LOADER, _LOADER.removesuffix(".1"):
        (folder / name).symlink_to(own)
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")]))
    # The program must find the same drivers as before, in the same order.
    vendors = os.environ.get("OCL_ICD_VENDORS") or "/etc/OpenCL/vendors"
    return {"LD_LIBRARY_PATH": path, "OCL_ICD_VENDORS": vendors, "OCL_ICD_PLATFORM_SORT": "none"}
