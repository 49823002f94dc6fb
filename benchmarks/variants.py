"""What lab.tune gains on kernels that nobody has tuned, and what running with variants costs.

The cases are those of benchmarks/untuned.py, or those of a file given with --cases, in the form
that benchmarks/strangers.py describes. The tuned kernel is judged by plain pyopencl alone.
"""

import faulthandler
import os
import subprocess
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import suppress
from importlib.util import find_spec
from itertools import product
from math import prod
from multiprocessing import get_context
from operator import itemgetter
from pathlib import Path
from statistics import geometric_mean, median
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

import numpy as np
import pyopencl as cl

import lab
from benchmarks.c_programs import built
from benchmarks.report import Report
from benchmarks.strangers import Case
from lab.devices.quirks import quiet_compiler, users_own_environment
from lab.engine.run import prepare
from lab.memory.mismatch import Tolerance, find_mismatch
from lab.records.tuningfolder import TuningRecord, write_tuning
from lab.records.variants import Call, Conditions, Reshaping, Variant

_SIDES = [(1, 4, 8, 16, 32, 64, 128, 256, 512, 1024), (1, 2, 4, 8, 16, 32, 64), (1, 2, 4)]
_LOOP = Path(__file__).with_name("empty_kernels.c")
_LAUNCHES = 200_000
_PEERS_SECONDS = 120  # after which Kernel Tuner's search counts as hung


class _Launch:
    """One build of a case, with buffers that it may share with another."""

    def __init__(self, queue: cl.CommandQueue, case: Case, buffers: dict[int, cl.Buffer]) -> None:
        with quiet_compiler():
            program = cl.Program(queue.context, case.source).build(case.options, cache_dir=False)
        self._queue, self._buffers, self._kernel = queue, buffers, cl.Kernel(program, case.name)
        self._sizes = case.global_size, case.local_size

    def seconds(self, args: list[Any]) -> float:
        for position, buffer in self._buffers.items():
            cl.enqueue_copy(self._queue, buffer, args[position])
        given = (self._buffers.get(position, arg) for position, arg in enumerate(args))
        (event := self._kernel(self._queue, *self._sizes, *given)).wait()
        return 1e-9 * (event.profile.end - event.profile.start)

    def results(self, args: list[Any]) -> list[Any]:
        self.seconds(args)
        arrays = [np.empty_like(args[position]) for position in self._buffers]
        for array, buffer in zip(arrays, self._buffers.values(), strict=True):
            cl.enqueue_copy(self._queue, array, buffer)
        return arrays

    def agrees_with(self, other: "_Launch", args: list[Any]) -> bool:
        pairs = zip(self.results(args), other.results(args), strict=True)
        return not any(find_mismatch(got, wanted, got.dtype, Tolerance()) for got, wanted in pairs)


def untuned_kernels(report: Report, cases: Mapping[str, Callable[[], Any]], selector: str) -> None:
    """A case that reads CORPUS_SEED gives other data for the last check."""
    device = lab.devices(selector)[0]
    context = cl.Context([device.handle])
    queue, rows = _queue_in(context), []
    for name, make in cases.items():
        os.environ["CORPUS_SEED"] = "1"
        case = Case(*make()).unseen()
        os.environ["CORPUS_SEED"] = "2"
        with users_own_environment():
            rows.append(_one_kernel(report, name, case, Case(*make()).args, queue))
    gains, by_groups, seconds, wrong = zip(*rows, strict=True)
    report.say(f"Of {len(rows)}: median {median(gains):.2f}, {sum(e > 2 for e in gains)} over 2×.")
    report.target("original ÷ tuned, geometric mean", geometric_mean(gains), "≥", 1.5)
    if find_spec("kernel_tuner"):
        ratio = geometric_mean(gains) / geometric_mean(by_groups)
        report.target("the same ÷ the gain of Kernel Tuner's group sizes", ratio, "≥", 1.2)
    report.target("kernels over 3% slower", sum(each < 1 / 1.03 for each in gains), "≤", 0)
    report.target("kernels that are wrong on fresh inputs", sum(wrong), "≤", 0)
    report.target("seconds to tune one, median", median(seconds), "≤", 10)


def _one_kernel(
    report: Report, name: str, case: Case, fresh: list[Any], queue: cl.CommandQueue
) -> tuple[float, float, float, bool]:
    buffers = _buffers_for(case, queue.context)
    with lab.capture(jobs=True, snapshot_limit="8Gi") as captured:
        (original := _Launch(queue, case, buffers)).seconds(case.args)
    start = perf_counter()
    tuning = lab.tune(captured)
    seconds, rivals = perf_counter() - start, {"original": original}
    for variant in tuning.record.variants:
        sizes, local = variant.reshaping.sizes_for(
            Call(case.global_size, case.local_size or (), {})
        )
        own = Case(variant.text, case.name, list(variant.options), sizes, local or None, [])
        rivals["tuned"] = _Launch(queue, own, buffers)
    if local := _by_kernel_tuner(case, queue.device):
        rivals["groups"] = _Launch(queue, case._replace(local_size=local), buffers)
    samples, starts = {key: list[float]() for key in rivals}, list(case.args)
    for position in buffers:
        starts[position] = cl.Buffer(
            queue.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=starts[position]
        )
    for turn in range(12):
        for key in list(rivals)[:: 1 if turn % 2 else -1]:
            samples[key].append(rivals[key].seconds(starts))
    times = {key: median(own[1:]) for key, own in samples.items()}
    gain, by_groups = (
        times["original"] / times.get(e, times["original"]) for e in ("tuned", "groups")
    )
    is_wrong = "tuned" in rivals and not rivals["tuned"].agrees_with(original, fresh)
    report.say(
        f"{name}: {lab.format_seconds(times['original'])}, {gain:.2f}× (groups alone "
        f"{by_groups:.2f}×) in {seconds:.1f} s. {'WRONG ' * is_wrong}{tuning.table.changes[0]}"
    )
    return gain, max(by_groups, 1), seconds, is_wrong


def _by_kernel_tuner(case: Case, device: cl.Device) -> tuple[int, ...]:
    """The best groups that divide the range and give the right answer, if there are any.

    Another size may overrun memory, and so crash or hang the child that tries it.
    """
    if not find_spec("kernel_tuner") or _uses_local_memory(case.job(case.args), device):
        return ()
    place = cl.get_platforms().index(device.platform), device.platform.get_devices().index(device)
    with ProcessPoolExecutor(1, get_context("spawn")) as child, suppress(BrokenExecutor):
        return child.submit(_search_groups, case, *place).result()
    return ()


def _search_groups(case: Case, platform: int, device: int) -> tuple[int, ...]:
    import kernel_tuner

    faulthandler.dump_traceback_later(_PEERS_SECONDS, exit=True)
    names = ["block_size_x", "block_size_y", "block_size_z"][: len(case.global_size)]
    sides = (
        [n for n in own if not size % n]
        for own, size in zip(_SIDES, case.global_size, strict=False)
    )
    space = dict(zip(names, sides, strict=True))
    options = case.options.split() if isinstance(case.options, str) else list(case.options)
    least = min(16, max(map(prod, product(*space.values()))))
    with warnings.catch_warnings(action="ignore"), users_own_environment():
        results, _ = kernel_tuner.tune_kernel(
            case.name, case.source, case.global_size, case.args, space,
            restrictions=[f"{least} <= {' * '.join(names)} <= 1024"], compiler_options=options,
            platform=platform, device=device, lang="OpenCL", quiet=True,
        )  # fmt: skip
    timed = sorted((e for e in results if isinstance(e.get("time"), float)), key=itemgetter("time"))
    context = cl.Context([cl.get_platforms()[platform].get_devices()[device]])
    queue, buffers = _queue_in(context), _buffers_for(case, context)
    original = _Launch(queue, case, buffers)
    for local in (tuple(each[name] for name in names) for each in timed[:5]):
        if _Launch(queue, case._replace(local_size=local), buffers).agrees_with(
            original, case.args
        ):
            return local
    return ()


def _queue_in(context: cl.Context) -> cl.CommandQueue:
    return cl.CommandQueue(context, properties=cl.command_queue_properties.PROFILING_ENABLE)


def _buffers_for(case: Case, context: cl.Context) -> dict[int, cl.Buffer]:
    arrays = {i: each for i, each in enumerate(case.args) if isinstance(each, np.ndarray)}
    return {i: cl.Buffer(context, 0, each.nbytes) for i, each in arrays.items()}


def _uses_local_memory(job: lab.Job, device: cl.Device) -> bool:
    reading = prepare(job, lab.Plan(devices=device)).reading
    return not reading or "addrspace(3)" in reading.function.body or reading.function.requires_group


def causes(report: Report, cases: Mapping[str, Callable[[], Any]], selector: str) -> None:
    """How many of the kernels that are far below their roofs are told why."""
    has_cause = []
    for name, make in cases.items():
        case = Case(*make())
        roofline = lab.roofline(case.job(case.args), selector)
        fraction, found = roofline.table.fraction[0], [each.cause for each in roofline.explain()]
        report.say(f"{name}: {fraction:.0%} of its roof. {', '.join(found)}")
        has_cause += [bool(found)] * (not fraction >= 0.2)  # an unknown part counts too
    what = f"% with no cause, of {len(has_cause)} under 20% of their roofs"
    report.target(what, 100 * has_cause.count(False) / (len(has_cause) or 1), "≤", 20)


def applying(report: Report, devices: str) -> None:
    """The loop's kernel has no variant, and then one that is no faster and has every condition."""
    with TemporaryDirectory() as name:
        folder = Path(name)
        program, result = built(_LOOP, folder), folder / "seconds"
        for device in lab.devices(devices):
            command = [str(program), device.name, "1", "1000", str(result), "0", "with arguments"]
            source = lab.Program(command).capture(jobs=True).job("nothing").kernel.assembled
            conditions = Conditions(((2, np.int32(1).tobytes()),), ((0, 1),), (1,), (1,), False)
            text = source.files[0][1].replace("{}", "{ n = 1; }")
            variant = Variant(
                "nothing", source.digest, device.name, text, (), conditions, Reshaping()
            )
            write_tuning(TuningRecord(), folder / "no variant")
            write_tuning(TuningRecord(variants=(variant,)), folder / "every launch replaced")
            command[2], replaced = (
                str(_LAUNCHES),
                {"no variant": 0, "every launch replaced": _LAUNCHES + 1},
            )
            loops, others = defaultdict(list), defaultdict(list)
            for way in ["", *replaced] * 9:
                applied = [sys.executable, "-m", "lab", "apply", folder / way] * bool(way)
                with users_own_environment():
                    start = perf_counter()
                    done = subprocess.run(applied + command, capture_output=True, check=True)
                loops[way].append(float(result.read_text()))
                others[way].append(perf_counter() - start - loops[way][-1])
                assert not way or f"replaced {replaced[way]} of".encode() in done.stderr
            for way in replaced:
                alone, under = median(loops[""]), median(loops[way])
                report.say(
                    f"{device.driver}, {way}: {1e6 * under / _LAUNCHES:.2f} µs a launch, against "
                    f"{1e6 * alone / _LAUNCHES:.2f}. The command itself adds "
                    f"{lab.format_seconds(median(others[way]) - median(others['']))}."
                )
                report.target(f"{device.driver}, {way}: loop ÷ alone", under / alone, "≤", 1.1)
