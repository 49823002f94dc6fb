"""Making jobs of a capture's steps."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
import pyopencl as cl
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from lab.binding.binding import parameters_of
from lab.compiler.kernel import Kernel
from lab.compiler.programs import portable_options
from lab.compiler.signature import SCALARS, Parameter
from lab.compiler.source import Source
from lab.devices.discovery import NO_DEVICE, discover
from lab.jobs.job import Job
from lab.jobs.work import Chain
from lab.memory.buffer import Resident
from lab.memory.elements import PAGE, clusters, fields_of, page_aligned
from lab.records.errors import BuildError, LabError, RunError
from lab.records.files import internal_source
from lab.records.launches import Argument, Copy, Fill, Launch, Step, Steps, View, views_of
from lab.records.units import Bytes

_LONG_CHAIN = 64  # steps; a loop of more is quicker to prepare and to balance as repetitions
# half is left out because it needs an extension.
_C_TYPES = {code: name for name, code in SCALARS.items() if name != "half"}


class Replay:
    """Each job or chain that it makes has arrays of its own."""

    def __init__(self, steps: Steps) -> None:
        self._steps = steps
        self._kernels: dict[object, tuple[Kernel, list[Parameter]]] = {}

    def job(self, launch: Launch) -> Job:
        job = self._job(launch, _Memory([launch], self._steps.snapshots))
        return replace(job, args=_with_overlaps_shared(job.args))

    def chain(self) -> Chain:
        """Uploads, fills and copies become small kernels, so that they too can be split."""
        steps = _those_that_matter(self._steps.steps)
        memory = _Memory(steps, self._steps.snapshots)
        # Launches come first, since they show what types the other steps move.
        bare = list(map(_bare, steps))
        distinct = sorted(dict.fromkeys(bare), key=lambda s: not isinstance(s, Launch))
        made = {
            step: self._job(step, memory) if isinstance(step, Launch) else memory.moving(step)
            for step in distinct
        }
        jobs: list[Job] = []
        for step, key in zip(steps, bare, strict=True):
            jobs += [upload for view in views_of(step) for upload in memory.uploads(view)]
            jobs.append(made[key])
        period = _period(jobs) if len(jobs) > _LONG_CHAIN else len(jobs)
        return Chain(jobs[:period], len(jobs) // period)

    def _job(self, launch: Launch, memory: "_Memory") -> Job:
        kernel, parameters = self._kernel(launch)
        if len(parameters) != len(launch.args):
            raise LabError(f"{launch.name} has other parameters here than it had when captured.")
        args = [_value(*pair, memory) for pair in zip(parameters, launch.args, strict=True)]
        return Job(kernel, launch.global_size, args, launch.local_size)

    def _kernel(self, launch: Launch) -> tuple[Kernel, list[Parameter]]:
        """The launch's kernel and its parameters, from a build. Its own device is tried first."""
        offset = (*(launch.offset or ()), 0, 0, 0)[:3]
        if (key := (launch.program, launch.name, offset)) in self._kernels:
            return self._kernels[key]
        text, options, files = self._steps.programs[launch.program or 0]
        source = Source(text, portable_options(options), files)
        if any(offset):
            defines = "".join(f"#define LAB_START_{d} {n}UL\n" for d, n in enumerate(offset))
            source = source.preceded_by(defines + internal_source("offset"))
        kernel, errors = Kernel.of(source, launch.name), list[LabError]()
        for device in sorted(discover(), key=lambda each: each.name != launch.device):
            try:
                parameters = parameters_of(Job(kernel, launch.global_size, []), device)
            except BuildError as error:
                errors.append(error)
            except cl.Error as error:
                errors.append(RunError(f"The driver of {device.name} failed: {error}"))
            else:
                return self._kernels.setdefault(key, (kernel, parameters))
        raise errors[0] if errors else LabError(NO_DEVICE)


class _Memory:
    """An array for each buffer, with each byte as the first of the steps to read it found it."""

    def __init__(self, steps: Sequence[Step], snapshots: Sequence[Bytes]) -> None:
        self._snapshots, views = snapshots, [view for step in steps for view in views_of(step)]
        self._typed: dict[object, NDArray[Any]] = {}
        self._dtypes: dict[int, np.dtype[Any]] = {}  # as a kernel first saw each buffer
        extents: dict[int, tuple[int, int]] = {}
        for buffer, start, end, *_ in views:
            low, high = extents.get(buffer, (start, end))
            extents[buffer] = min(low, start // PAGE * PAGE), max(high, end)
        self._arrays = {
            buffer: (low, page_aligned(high - low)) for buffer, (low, high) in extents.items()
        }
        earliest: dict[object, View] = {}
        for view in (view for view in views if view.snapshot is not None):
            earliest.setdefault(view[:3], view)
        for view in reversed(earliest.values()):
            self._bytes(view)[:] = snapshots[view.snapshot or 0]

    def array(self, view: View, dtype: np.dtype[Any], unit: int) -> NDArray[Any]:
        """A pool's buffer may be longer than a whole number of elements."""
        self._dtypes.setdefault(view.buffer, dtype)
        raw = self._bytes(view)
        array = raw[: raw.size // unit * unit].view(dtype)
        return self._typed.setdefault((view[:2], dtype, array.size), array)

    def uploads(self, view: View) -> Iterator[Job]:
        for start, end in view.uploads:
            data = page_aligned(end - start)
            data[:] = self._snapshots[view.snapshot or 0][start - view.start : end - view.start]
            dtype = self._dtype_for(target := View(view.buffer, start, end))
            yield _moving("upload", self.array(target, dtype, 1), data.view(dtype))

    def moving(self, step: Fill | Copy) -> Job:
        dtype = self._dtype_for(*views_of(step))
        target = self.array(step.target, dtype, 1)
        if isinstance(step, Copy):
            return _moving("copy", target, self.array(step.source, dtype, 1))
        pattern = np.frombuffer(step.pattern * -(-dtype.itemsize // len(step.pattern)), dtype)
        return _moving("fill", target, pattern.copy(), np.uint32(pattern.size))

    def _dtype_for(self, *views: View) -> np.dtype[Any]:
        """Floats are moved as floats, since `verify` holds anything else to every bit."""
        seen = next(
            (self._dtypes[v.buffer] for v in views if v.buffer in self._dtypes), np.dtype("u4")
        )
        numbers = [each.dtype for each in fields_of(seen) if not each.is_padding]
        floats = [each for each in numbers if each.kind == "f"]
        for dtype in (*floats, *numbers, np.dtype("u2")):
            fits = not any(edge % dtype.itemsize for v in views for edge in (v.start, v.end))
            if fits and dtype.str[1:] in _C_TYPES:
                return dtype
        return np.dtype("u1")

    def _bytes(self, view: View) -> Bytes:
        low, array = self._arrays[view.buffer]
        return array[view.start - low : view.end - low]


def _bare(step: Step) -> Step:
    """The step without the details that differ from one time round a loop to the next."""

    def bare(each: Any) -> Any:
        return View(*each[:3]) if isinstance(each, View) else each

    if isinstance(step, Launch):
        return step._replace(args=tuple(map(bare, step.args)), lack="")
    return type(step)(*map(bare, step))


def _period(jobs: list[Job]) -> int:
    count = len(jobs)
    return next(n for n in range(1, count + 1) if not count % n and jobs[n:] == jobs[: count - n])


def _moving(name: str, target: NDArray[Any], *others: Any) -> Job:
    return Job(_mover(name, _C_TYPES[target.dtype.str[1:]]), target.size, [target, *others])


@lru_cache
def _mover(name: str, element: str) -> Kernel:
    return Kernel(internal_source("replay"), f"captured_{name}", f"-DELEMENT={element}")


def _those_that_matter(steps: Sequence[Step]) -> list[Step]:
    """A fill or a copy is left out unless it is to a buffer whose bytes can reach a launch."""
    used = {view.buffer for step in steps if isinstance(step, Launch) for view in views_of(step)}
    for step in reversed(steps):
        if isinstance(step, Copy) and step.target.buffer in used:
            used.add(step.source.buffer)
    return [
        step
        for step in steps
        if isinstance(step, Launch)
        or (step.target.buffer in used and step.target.start < step.target.end)
    ]


def _value(parameter: Parameter, arg: Argument, memory: _Memory) -> Any:
    """The layer knows an argument only by its size and bytes, so the parameter says what it is."""
    scalar = parameter.scalar
    if isinstance(arg, View) and parameter.space in ("global", "constant"):
        dtype = scalar or (parameter.struct.dtype if parameter.struct else np.dtype("u1"))
        return memory.array(arg, dtype, parameter.size or dtype.itemsize)
    if parameter.space == "local" and isinstance(arg, int):
        return cl.LocalMemory(arg)
    if parameter.type_name == "queue_t":
        return None
    if parameter.space == "private" and isinstance(arg, bytes):
        if scalar is None or len(arg) != parameter.size:
            return arg
        numbers = np.frombuffer(arg, scalar)
        return numbers[0] if len(numbers) == 1 else tuple(numbers)
    if parameter.space != "private" and not (isinstance(arg, bytes) and any(arg)):
        return None
    raise LabError(f"The capture did not see what was passed for `{parameter}`.")


def _with_overlaps_shared(args: Sequence[Any]) -> tuple[Any, ...]:
    """A job takes sub-buffers that overlap only as views of one `lab.Buffer`."""
    shared = {}
    for cluster in clusters(each for each in args if isinstance(each, np.ndarray)):
        if len(cluster.arrays) > 1 and len({each.dtype for each in cluster.arrays}) == 1:
            first, size = cluster.arrays[0], cluster.arrays[0].itemsize
            whole = Resident(as_strided(first, ((cluster.high - cluster.low) // size,)))
            for each in cluster.arrays:
                start = (each.ctypes.data - cluster.low) // size
                shared[id(each)] = whole[start : start + each.size]
    return tuple(shared.get(id(arg), arg) for arg in args)
