"""Compiles that a driver hides before a launch."""

import pandas as pd

from lab.records.trace import HOST

# PoCL compiles again, between `submit` and `start`, the first time that it meets a shape of
# launch. A wait this long on an idle device is taken for that, and not for the device's speed.
COMPILE_PAUSE_SECONDS = 0.005


def compile_pauses(commands: pd.DataFrame, may_compile: pd.Series, label: str) -> pd.DataFrame:
    """Host spans for the pauses before one device's commands, which are in order of start."""
    free = commands.end.cummax().shift(fill_value=0.0)
    ready = commands.submit.clip(lower=free)
    is_pause = may_compile & (commands.start - ready > COMPILE_PAUSE_SECONDS)
    kernels = commands[is_pause & (commands.kind == "kernel")]
    return kernels.assign(
        device=HOST,
        lane="driver",
        kind="build",
        name=kernels.name + f", at its first launch on {label}",
        end=kernels.start,
        **dict.fromkeys(["queued", "submit", "start"], ready[kernels.index]),
    )
