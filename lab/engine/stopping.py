"""Ending a run that has failed, so that nothing can still write to the user's arrays."""

import math
import threading
from collections.abc import Collection, Iterable
from contextlib import suppress
from time import perf_counter, sleep

import pyopencl as cl

from lab.devices.pool import Worker
from lab.devices.quirks import outlive_the_interpreter
from lab.devices.recorder import Log
from lab.devices.threads import Helper
from lab.records.errors import RunTimeout

_GRACE_SECONDS = 1.0  # after a timeout, for the commands in flight to end


def wind_down(
    error: BaseException,
    owner: object,
    workers: Collection[Worker],
    logs: Collection[Log],
    helpers: Iterable[Helper] = (),
) -> None:
    """Wait for the helpers and the logs' commands. `owner` holds the memory that those use.

    If the grace runs out or a second Ctrl-C comes, this raises, and the error says so.
    """
    idle = {helper: threading.Event() for helper in helpers}
    for helper, flag in idle.items():
        helper.submit(flag.set)
    give_up = perf_counter() + (_GRACE_SECONDS if isinstance(error, RunTimeout) else math.inf)
    try:
        while not all(flag.is_set() for flag in idle.values()) or any(map(Log.is_running, logs)):
            if perf_counter() > give_up:
                raise error
            for worker in workers:  # asking after a command need not send it to the device
                with suppress(cl.Error):
                    worker.flush()
            sleep(0.001)
    except BaseException as last:
        outlive_the_interpreter((owner, logs))
        last.args = (f"{last} A kernel is still running, and may yet write to the arrays.",)
        raise
