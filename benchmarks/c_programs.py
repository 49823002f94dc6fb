"""Building a C program against the OpenCL loader that pyopencl uses."""

import sys
from pathlib import Path

import psutil

from lab.capture.layer.building import compile_c


def loader_of_pyopencl() -> Path:
    libraries = (Path(each.path) for each in psutil.Process().memory_maps())
    return next(path for path in libraries if path.name.startswith("libOpenCL"))


def built(source: Path, folder: Path) -> Path:
    """It needs OpenCL's headers, which the conda environment has."""
    loader = loader_of_pyopencl()
    flags = ["-O2", "-w", "-pthread", "-DCL_TARGET_OPENCL_VERSION=300", f"-I{sys.prefix}/include"]
    compile_c([*flags, source, loader, f"-Wl,-rpath,{loader.parent}"], folder / source.stem)
    return folder / source.stem
