"""The lab and its peers, each warmed up and, where it has settings, at its best ones."""

from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec
from itertools import product
from typing import Any

import lab
from benchmarks.handwritten import Call, Host, is_array
from benchmarks.race import Contestant, KnownAnswer, Track, fastest
from lab.devices.discovery import Device
from lab.devices.selectors import leaving_cores_for
from lab.engine.run import plan_for
from lab.experiments.bench import warm_run
from lab.jobs.work import Work, afresh


def splitlab(track: Track, **plan: Any) -> Contestant:
    return warm(track.job, track, **plan)


def warm(work: Work, track: Track | KnownAnswer, **plan: Any) -> Contestant:
    own = afresh(work)  # as a user's would be
    warm_run(own, plan_for(own, plan), track.reset)
    return Contestant(lambda: lab.run(own, **plan), track)


def with_release(contestant: Contestant) -> Contestant:
    """It lets go of its events before the clock stops, as a hand-written loop does."""
    return contestant._replace(call=lambda: contestant.call().wall)


def first_run(work: Work, track: Track | KnownAnswer, **plan: Any) -> Contestant:
    """New work each time. It is freed after the clock has stopped."""

    def call() -> object:
        own = afresh(work)
        return own, lab.run(own, **plan)

    call()
    return Contestant(call, track)


def by_hand(track: Track, host: Host, device: Device) -> Contestant:
    if device.shares_host_memory:
        local = fastest(host.local_sizes(), host.zero_copy)
        return Contestant(host.zero_copy(local), track, f"zero-copy, local size {local}")
    local = fastest(host.local_sizes(), lambda local: host.pipelined(local, 8))
    chunks = fastest([16, 32, 8, 4, 2, 1, 64, 128], lambda chunks: host.pipelined(local, chunks))
    return Contestant(host.pipelined(local, chunks), track, f"{chunks} chunks, local size {local}")


def textbook(track: Track, device: Device) -> Contestant:
    return _warmed(Host(track.job, device.handle).textbook(), track)


def best_static(track: Track, devices: Sequence[Device], share: float) -> Contestant:
    """Climbs from a likely share. It may leave cores free too."""
    job = replace(track.job)

    def make(setting: tuple[Sequence[Device], float, int | None]) -> Call:
        plan = dict(zip(("devices", "share", "chunks"), setting, strict=True))
        warm_run(job, lab.Plan.from_keywords(plan), lambda: None)
        return lambda: lab.run(job, **plan)

    teams = dict.fromkeys([tuple(devices), tuple(leaving_cores_for(devices, d) for d in devices)])
    counts = [None] if all(device.shares_host_memory for device in devices) else [32, 8, 64, None]
    step = min(share, 1 - share) / 2
    settings = [(devices, round(share), count) for count in [*counts, 4, 16]]
    if step > 0.005:  # or else the slower device has nothing to add
        team, _, chunks = fastest(product(teams, [share], counts), make)
        finest = step / 20
        while step > finest:
            near = [(team, s, chunks) for s in (share, share - step, share + step) if 0 < s < 1]
            better = fastest(near, make)[1]
            share, step = better, step * (0.5 if better == share else 0.7)
        settings.insert(0, (team, share, chunks))
    team, share, chunks = best = fastest(settings, make)
    units = " + ".join(str(device.compute_units) for device in team)
    return Contestant(make(best), track, f"share {share:.3f}, {chunks or 2} chunks, {units} units")


def libraries(name: str, track: Track, *kinds: str) -> dict[str, Contestant]:
    """Those for these kinds of device that are installed and have a direct way to say the job."""
    args = [arg.array if is_array(arg) else arg for arg in track.job.args]
    args = [arg for arg in args if isinstance(arg, int | float) or hasattr(arg, "dtype")]
    calls = {"numpy": lambda: track.job.reference(*args)} if "cpu" in kinds else {}
    if "gpu" in kinds and find_spec("cupy") and name in ("vector_add", "fill", "triad", "gemm"):
        calls["CuPy"] = lambda: _with_cupy(track.job)
    if "cpu" in kinds and find_spec("numba") and name in ("vector_add", "fill", "triad"):
        from benchmarks import loops

        calls["numba"] = lambda: getattr(loops, name)(*args)
    return {library: _warmed(call, track) for library, call in calls.items()}


def _with_cupy(job: lab.Job) -> None:
    """These references are array expressions, which CuPy runs as they are."""
    import cupy

    def on_gpu(arg: Any) -> Any:
        if not is_array(arg):
            return arg
        return (
            cupy.asarray(arg.array) if arg.reads else cupy.empty(arg.array.shape, arg.array.dtype)
        )

    args = [on_gpu(arg) for arg in job.args]
    job.reference(*args)
    for arg, result in zip(job.args, args, strict=True):
        if is_array(arg) and arg.writes:
            result.get(out=arg.array)


def _warmed(call: Call, track: Track) -> Contestant:
    call()
    return Contestant(call, track)
