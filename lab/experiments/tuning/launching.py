"""Checking and timing variants by plain launches, as a program makes them. It runs in a child."""

import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from lab.compiler.programs import build
from lab.compiler.source import Source
from lab.devices import quirks, selectors
from lab.devices.timestamps import calibrate, device_seconds
from lab.experiments.isolated import Crashed, Stage
from lab.experiments.verifying.unsplit import OnDevice, Positions, Unsplit, context_of
from lab.memory.mismatch import Tolerance, find_mismatch, largest_error
from lab.records.errors import RunError, WrongResult
from lab.records.units import Bytes
from lab.records.variants import Sizes

_SAMPLE_SECONDS, _MOST_LAUNCHES = 0.002, 25  # for one sample of a short kernel


class StoredCase(NamedTuple):
    """The files of each array before a launch, and as it must be afterwards."""

    start: Mapping[Positions, Path]
    end: Mapping[Positions, Path]
    is_made_up: bool


class StoredArray(NamedTuple):
    name: str
    element: np.dtype[Any]
    reads: bool
    writes: bool


@dataclass(frozen=True)
class StoredLaunch:
    """A launch whose data is in files, which all the children map. The first case is its own.

    is_unordered: its atomics may put its results in any order.
    """

    launch: Unsplit
    offset: Sizes
    arrays: Mapping[Positions, StoredArray]
    cases: list[StoredCase]
    is_unordered: bool

    def __hash__(self) -> int:
        return hash(tuple(self.cases[0].start.values()))


class Runnable(NamedTuple):
    """A variant, as it is to be launched. An empty local size is left to the driver."""

    source: Source
    global_size: Sizes
    local_size: Sizes


class Launcher:
    """settings: a captured program's variables for its driver, in place of the lab's own."""

    def __init__(
        self,
        address: tuple[int, ...],
        settings: Mapping[str, str] | None,
        watch: Callable[[Stage], object],
    ) -> None:
        self._watch, self._for_life = watch, ExitStack()
        if settings is not None:
            self._for_life.enter_context(quirks.users_own_environment())
            os.environ.update(settings)
        quirks.expect_one_queue()
        profiling = cl.command_queue_properties.PROFILING_ENABLE
        device = selectors.at_address(*address).handle
        self._queue = cl.CommandQueue(context_of(device), device, profiling)
        calibrate(self._queue)
        self._kernel = lru_cache(maxsize=None)(self._new_kernel)
        self._arguments = lru_cache(maxsize=1)(self._new_arguments)

    def check(
        self,
        stored: StoredLaunch,
        variant: Runnable,
        tolerance: Tolerance | None,
        is_thorough: bool,
    ) -> tuple[float, float]:
        """Returns the largest relative error, and the seconds of a launch.

        tolerance: if it is given, an error beyond it is a `WrongResult`.
        is_thorough: try every case, and look also at the arrays that the original does not write.
        """
        errors = [0.0]
        for number, case in enumerate(stored.cases if is_thorough else stored.cases[:1]):
            arguments = (
                self._new_arguments(stored, number) if is_thorough else self._arguments(stored, 0)
            )
            compared = {key: own for key, own in stored.arrays.items() if own.writes or is_thorough}
            for positions in () if is_thorough else compared:
                arguments.restore(positions)
            seconds = self._launch(stored, variant, arguments)
            self._watch(Stage.MAKE)
            for positions, array in compared.items():
                wanted = _mapped(case.end[positions])
                arguments.fetch(positions, got := np.empty(wanted.size, np.uint8))
                try:
                    errors.append(_error_in(got, wanted, array, stored.is_unordered, tolerance))
                except WrongResult as error:
                    data = "random data" if case.is_made_up else "the launch's own data"
                    raise WrongResult(f"On {data}, {error}") from None
        return max(errors), seconds

    def sample(self, stored: StoredLaunch, variant: Runnable) -> float:
        """The seconds of one launch."""
        arguments, times = self._arguments(stored, 0), list[float]()
        while sum(times) < _SAMPLE_SECONDS and len(times) < _MOST_LAUNCHES:
            for positions, array in stored.arrays.items():
                if array.reads and array.writes:
                    arguments.restore(positions)
            times.append(self._launch(stored, variant, arguments, is_first=not times))
        return median(times[1:] or times)

    def _launch(
        self, stored: StoredLaunch, variant: Runnable, arguments: OnDevice, is_first: bool = True
    ) -> float:
        kernel, queue = self._kernel(variant.source, stored.launch.name), self._queue
        sizes = variant.global_size, variant.local_size or None, stored.offset or None
        if kernel.num_args != len(stored.launch.values) + sum(map(len, stored.arrays)):
            raise RunError("It does not take the same arguments as the original.")
        try:
            if is_first:
                arguments.give_to(kernel)
                self._watch(Stage.FIRST_RUN)
            queue.finish()
            return device_seconds(lambda: cl.enqueue_nd_range_kernel(queue, kernel, *sizes))
        except cl.Error as error:
            if error.routine in ("clEnqueueNDRangeKernel", "clSetKernelArg"):
                raise RunError(f"The driver refused its launch: {error}") from None
            raise Crashed(f"Its launch failed, as it does after a stray access: {error}") from None

    def _new_kernel(self, source: Source, name: str) -> cl.Kernel:
        return cl.Kernel(build(self._queue.context, source.text, source), name)

    def _new_arguments(self, stored: StoredLaunch, case: int) -> OnDevice:
        arrays = {key: _mapped(path) for key, path in stored.cases[case].start.items()}
        return OnDevice(replace(stored.launch, arrays=arrays), self._queue)


def _mapped(path: Path) -> Bytes:
    return np.asarray(np.memmap(path, mode="r"))


def _error_in(
    got: Bytes, wanted: Bytes, array: StoredArray, is_unordered: bool, tolerance: Tolerance | None
) -> float:
    if np.array_equal(got, wanted):
        return 0.0
    element = array.element
    got, wanted = got.view(element), wanted.view(element)
    if is_unordered:
        got, wanted = np.sort(got), np.sort(wanted)
    if tolerance and (mismatch := find_mismatch(got, wanted, element, tolerance)):
        (index,) = mismatch.first
        raise WrongResult(
            f"{mismatch.wrong} of the {mismatch.total} elements of {array.name} differ. "
            f"{array.name}[{index}] is {got[index]!s}, not {wanted[index]!s}."
        )
    return largest_error(got, wanted, element)
