"""Compiles that a driver hides before a launch."""

import pandas as pd

from lab.records.trace import HOST, LARGE_GRID

# PoCL compiles again, between `submit` and `start`, the first time that it meets a shape of
# launch. No compile is quicker than this, and a busy machine's time slices are.
_COMPILE_SECONDS = 0.01


def first_of_their_shape(commands: pd.DataFrame) -> pd.Series:
    """Which launches differ from all earlier ones in a way that makes PoCL compile again."""
    firsts = commands[commands.kind == "kernel"].drop_duplicates(
        ["name", "global_size", "local_size"]
    )
    shapes = [
        (name, local, max(size or [0]) >= LARGE_GRID if local else size)
        for name, size, local in zip(
            firsts.name, firsts.global_size, firsts.local_size, strict=True
        )
    ]
    is_first = ~pd.Series(shapes, firsts.index, dtype=object).duplicated()
    return is_first.reindex(commands.index, fill_value=False)


def compile_pauses(commands: pd.DataFrame, may_compile: pd.Series, label: str) -> pd.DataFrame:
    """Host spans for the pauses before one device's commands, which are in order of start."""
    free = commands.end.cummax().shift(fill_value=0.0)
    ready = commands.submit.clip(lower=free)
    is_pause = may_compile & (commands.start - ready > _COMPILE_SECONDS)
    kernels = commands[is_pause & (commands.kind == "kernel")]
    return kernels.assign(
        device=HOST,
        lane="driver",
        global_size=None,
        local_size=None,
        kind="build",
        name=kernels.name + f", at its first launch on {label}",
        end=kernels.start,
        **dict.fromkeys(["queued", "submit", "start"], ready[kernels.index]),
    )
