"""Running an executable under the layer."""

import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

from lab.capture.layer.building import built_layer
from lab.capture.layer.reading import read_logs
from lab.capture.log import CaptureLog
from lab.devices import loader, quirks
from lab.records.errors import LabError, trying_to

_IGNORED = (
    "The layer was never loaded, so nothing was recorded. Either the program made no OpenCL call, "
    "or its libOpenCL ignores OPENCL_LAYERS. ocl-icd 2.3 honours it, and LD_LIBRARY_PATH can "
    "make the program use that."
)


def run_under_layer(command: Sequence[str], log: CaptureLog) -> int:
    """Fill in the log, and return the exit status as a shell would give it."""
    if sys.platform != "linux":
        raise LabError("An executable can be captured only on Linux. Here, give a Python script.")
    layers = [*filter(None, [os.environ.get("OPENCL_LAYERS")]), str(built_layer())]
    with TemporaryDirectory(prefix="splitlab-") as folder:
        variables = {"OPENCL_LAYERS": os.pathsep.join(layers), "SPLITLAB_LOG": folder}
        if log.journal:  # a program from pyopencl's cache would reach the layer as a binary
            variables |= {
                "SPLITLAB_SNAPSHOT_LIMIT": str(log.journal.limit),
                "PYOPENCL_NO_CACHE": "1",
            }
        with quirks.users_own_environment(), loader.wheel_driver_registered():
            log.origin = perf_counter()  # on Linux, the layer's clock too
            status = _status_of(command, {**os.environ, **variables})
            log.ended = perf_counter()
        if not read_logs(log, Path(folder)):
            log.notes.append(_IGNORED)
    if status < 0:
        log.notes.append(
            f"The program was ended by signal {-status} ({signal.strsignal(-status)})."
        )
    return 128 - status if status < 0 else status


def _status_of(command: Sequence[str], environment: dict[str, str]) -> int:
    """A terminal sends Ctrl-C to the program too. The lab outlives it, to show what it did."""
    with trying_to("run", command[0]):
        program = subprocess.Popen(command, env=environment, close_fds=False)
    handlers = {
        signal.SIGINT: signal.signal(signal.SIGINT, signal.SIG_IGN),
        signal.SIGTERM: signal.signal(signal.SIGTERM, lambda *_: program.terminate()),
    }
    try:
        return program.wait()
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
