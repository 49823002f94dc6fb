"""Building a C program against the OpenCL loader that pyopencl uses."""

import sys
from pathlib import Path

from lab.capture.layer.building import compile_c
from lab.capture.layer.standby import loaded_loaders


def built(source: Path, folder: Path) -> Path:
    """It needs OpenCL's headers, which the conda environment has."""
    loader = loaded_loaders()[0]
    flags = ["-O2", "-w", "-pthread", "-DCL_TARGET_OPENCL_VERSION=300", f"-I{sys.prefix}/include"]
    compile_c([*flags, source, loader, f"-Wl,-rpath,{loader.parent}"], folder / source.stem)
    return folder / source.stem
