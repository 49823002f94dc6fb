"""Making a job of a captured launch."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from math import inf, prod
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
import pyopencl as cl

from lab.binding.binding import bind, parameters_of, with_facts
from lab.capture.arrays import Arrays, with_overlaps_shared
from lab.compiler import rewriting, spirv
from lab.compiler.clang import Unreadable
from lab.compiler.kernel import Kernel
from lab.compiler.preprocessor import is_alike_everywhere
from lab.compiler.programs import portable_options
from lab.compiler.reading import ParsedKernel, start_reading
from lab.compiler.signature import IMAGE, SAMPLER, UNKNOWN, Parameter, described_in
from lab.compiler.source import Source
from lab.devices.discovery import NO_DEVICE, Device, discover
from lab.devices.events import Phases
from lab.devices.guard import driver_calls
from lab.devices.pool import PROCESS_POOL
from lab.devices.quirks import has_safe_barriers
from lab.devices.threads import first_done
from lab.jobs.job import Job, data_of
from lab.jobs.recorded import Piece, Recorded, RecordedStep
from lab.jobs.work import signature_of
from lab.memory.images import Sampler, channel_dtype
from lab.records.errors import BuildError, LabError, RunError
from lab.records.files import internal_source
from lab.records.launches import Argument, Launch, ProgramText, SamplerModes, Steps, View, views_of

T = TypeVar("T")


class _Described(NamedTuple):
    kernel: Kernel
    parameters: list[Parameter]
    reading: ParsedKernel | None = None


class Place(NamedTuple):
    """Where some of a buffer's bytes are: in the argument at a position of one of some jobs."""

    job: int
    position: int
    view: View


class Made(NamedTuple):
    """The jobs that stand for a step. `places` go by the positions of the step's own arguments."""

    jobs: list[Job]
    places: dict[int, Place]


Contents = tuple[View, Piece | None, Piece | None]  # before a step, and after it


class Replay:
    """Each job that it makes has arrays of its own."""

    def __init__(self, steps: Steps) -> None:
        self.steps = steps
        self._kernels: dict[object, Kernel] = {}
        self._descriptions: dict[Kernel, _Described] = {}

    def job(self, launch: Launch, title: str) -> Job:
        made = self.made(launch, Arrays(views_of(launch), self.steps.snapshots))
        job = replace(made.jobs[0], args=with_overlaps_shared(made.jobs[0].args))
        step = recorded_step(title, 1, self.contents(launch.args, made, [0]))
        kept = step.before, step.after, [step], launch.device, self.risks_barriers([launch])
        return self.made_of(launch, replace(job, recorded=Recorded(signature_of(job), *kept)))

    def risks_barriers(self, launches: Sequence[Launch]) -> bool:
        """Whether PoCL, if it ran them, may have miscompiled one."""
        texts = (self.source_of(e).text for e in {e.program: e for e in launches}.values())
        return not has_safe_barriers(self.steps.settings) and any("barrier" in e for e in texts)

    def made_of(self, launch: Launch, job: Job) -> Job:
        """Remember which launch a job stands for."""
        _origins[job] = self, launch
        return job

    def source_of(self, launch: Launch) -> Source:
        """As the program built it, even with its vendor's options."""
        return self._source(self.steps.programs[launch.program or 0], tuple)

    def element_of(self, launch: Launch, position: int) -> np.dtype[Any]:
        """The type of the numbers that a launch's argument points to."""
        known = self._described(launch, self._kernel(launch))
        parameter, arg = known.parameters[position], launch.args[position]
        if isinstance(arg, View) and arg.image:
            return channel_dtype(arg.image.channel_type)
        element = _element_of(parameter)
        stored = known.reading and element.itemsize == 1 and known.reading.stored_floats([position])
        return stored or element

    def contents(self, args: Sequence[Any], made: Made, numbers: Sequence[int]) -> list[Contents]:
        """The snapshots of a step's `args`. `numbers` are the places of its jobs in their chain."""

        def piece(place: Place, view: View, snapshot: int | None) -> Piece | None:
            part = slice(place.view.start - view.start, place.view.end - view.start)
            data = None if snapshot is None else self.steps.snapshots[snapshot][part]
            return None if data is None else Piece(numbers[place.job], place.position, 0, data)

        return [
            (own.view, piece(own, args[i], args[i].snapshot), piece(own, args[i], args[i].result))
            for i, own in made.places.items()
        ]

    def start_reading(self, launches: Iterable[Launch]) -> None:
        """So that clang works on several kernels at once."""
        for kernel in dict.fromkeys(map(self._kernel, launches)):
            _reading_of(kernel)

    def made(self, launch: Launch, arrays: Arrays) -> Made:
        known, args = self._described(launch, self._kernel(launch)), launch.args
        if len(known.parameters) != len(args):
            raise LabError(f"{launch.name} has other parameters here than it had when captured.")
        views = {i: arg for i, arg in enumerate(args) if isinstance(arg, View)}
        if not (inside := {i: view.offset for i, view in views.items() if view.offset}):
            return _job_of(launch, known, args, arrays)
        made = _job_of(launch, known, _from_their_pointers(args), arrays)
        buffers = {views[i].buffer for i in inside}
        source, cut = known.kernel.assembled, [i for i in views if views[i].buffer in buffers]
        if known.kernel.runs_whole or _on_a_device(
            launch, partial(_stays_inside, made.jobs[0], cut)
        ):
            return made
        # It may reach before a pointer, so it gets the whole allocation, and moves the pointer.
        name = launch.entry or launch.name
        if source.is_spirv:
            source = replace(source, binary=spirv.with_shifts(source.binary, name, list(inside)))
        else:
            source = replace(source, text=rewriting.with_shifts(source.text, name, list(inside)))
        shifts = [np.int64(offset).tobytes() for offset in inside.values()]
        shifted = self._kernels.setdefault((source, name), Kernel.of(source, name))
        return _job_of(launch, self._described(launch, shifted), [*args, *shifts], arrays)

    def _kernel(self, launch: Launch) -> Kernel:
        offset = (*(launch.offset or ()), 0, 0, 0)[:3]
        if (key := (launch.program, launch.entry or launch.name, offset)) not in self._kernels:
            source = self._source(self.steps.programs[launch.program or 0], portable_options)
            self._kernels[key] = Kernel.of(with_offset(source, offset), key[1])
        return self._kernels[key]

    def _source(self, program: ProgramText, kept: Callable[[Any], tuple[str, ...]]) -> Source:
        text, options, files, libraries, number, device = program
        binary = b"" if number is None else self.steps.snapshots[number].tobytes()
        linked = tuple(self._source(each, kept) for each in libraries)
        return Source(text, kept(options), files, binary, device, linked)

    def _described(self, launch: Launch, kernel: Kernel) -> _Described:
        """A driver is asked only if clang cannot tell, since the job may run on another device."""
        if kernel not in self._descriptions:
            reading = first_done([future]).result() if (future := _reading_of(kernel)) else None
            if isinstance(reading, ParsedKernel):
                parameters = with_facts(described_in(reading.function), [reading])
                known = _Described(kernel, parameters, reading)
            else:
                ask = partial(parameters_of, Job(kernel, launch.global_size, []))
                known = _Described(kernel, _on_a_device(launch, ask))
            self._descriptions[kernel] = known
        return self._descriptions[kernel]


_origins = WeakKeyDictionary[Job, tuple[Replay, Launch]]()


def origin_of(job: Job) -> tuple[Replay, Launch] | None:
    return _origins.get(job)


def with_offset(source: Source, offset: Sequence[int]) -> Source:
    """A job has no global offset, so a launch's is written into its source."""
    starts = enumerate((*offset, 0, 0, 0)[:3])
    defines = "".join(f"#define LAB_START_{d} {n}UL\n" for d, n in starts)
    return source.preceded_by(defines + internal_source("offset")) if any(offset) else source


def _reading_of(kernel: Kernel) -> Future[ParsedKernel | Unreadable] | None:
    source = kernel.assembled
    if kernel.runs_whole or not (kernel.name and is_alike_everywhere(source.text)):
        return None
    return start_reading(source, kernel.name)


def _on_a_device(launch: Launch, ask: Callable[[Device], T]) -> T:
    """The first answer from a device that can build the kernel. Its own is tried first."""
    errors = list[LabError]()
    for device in sorted(discover(), key=lambda each: each.name != launch.device):
        try:
            return ask(device)
        except BuildError as error:
            errors.append(error)
        except cl.Error as error:
            errors.append(RunError(f"The driver of {device.name} failed: {error}"))
    raise errors[0] if errors else LabError(NO_DEVICE)


def recorded_step(title: str, jobs: int, contents: Sequence[Contents]) -> RecordedStep:
    before, after = ([each[when] for each in contents] for when in (1, 2))
    return RecordedStep(
        title, jobs, *([e for e in own if isinstance(e, Piece)] for own in (before, after))
    )


def _job_of(launch: Launch, known: _Described, args: Sequence[Argument], arrays: Arrays) -> Made:
    values = [_value(*pair, arrays) for pair in zip(known.parameters, args, strict=True)]
    places = {
        position: Place(0, position, View(arg.buffer, arg.start, arg.start + data_of(value).nbytes))
        for position, (arg, value) in enumerate(zip(args, values, strict=True))
        if isinstance(arg, View)
    }
    # Groups that are too large for a device here would only keep the job from it.
    is_blind = known.reading and not known.reading.asks_about_group
    local, largest = launch.local_size, (each.max_group_size for each in discover())
    if local and is_blind and prod(local) > min(largest, default=inf):
        local = None
    return Made([Job(known.kernel, launch.global_size, values, local)], places)


def _from_their_pointers(args: Sequence[Argument]) -> list[Argument]:
    """Each view runs from its pointer to the next pointer into the same allocation."""
    starts = [(arg.buffer, arg.start + arg.offset) for arg in args if isinstance(arg, View)]

    def cut(view: View) -> View:
        own = view.start + view.offset
        later = (start for buffer, start in starts if buffer == view.buffer and start > own)
        return view._replace(start=own, end=min([view.end, *later]), offset=0)

    return [cut(arg) if isinstance(arg, View) else arg for arg in args]


@driver_calls()
def _stays_inside(job: Job, positions: Sequence[int], device: Device) -> bool:
    binding = bind(job, [PROCESS_POOL.worker(device, Phases())], Phases())
    usages = (*binding.usages, *binding.null_usages)
    own = (each for each in usages if {*each.argument.positions} & {*positions})
    return all(each.footprint and each.footprint.stays_inside for each in own)


def _element_of(parameter: Parameter) -> np.dtype[Any]:
    return parameter.scalar or (parameter.struct.dtype if parameter.struct else np.dtype("u1"))


def _value(parameter: Parameter, arg: Argument, arrays: Arrays) -> Any:
    """The layer knows an argument only by its size and bytes, so the parameter says what it is."""
    scalar, space = parameter.scalar, parameter.space
    if isinstance(arg, View) and arg.image and space in (IMAGE, UNKNOWN):
        return arrays.image(arg, arg.image)
    if isinstance(arg, View) and space in ("global", "constant", UNKNOWN):
        dtype = _element_of(parameter)
        return arrays.typed(arg, dtype, parameter.size or dtype.itemsize)
    if isinstance(arg, SamplerModes) and space in (SAMPLER, UNKNOWN):
        return Sampler(*arg)
    if isinstance(arg, int) and space in ("local", UNKNOWN):
        return cl.LocalMemory(arg)
    if parameter.type_name == "queue_t":
        return None
    if isinstance(arg, bytes) and space in ("private", UNKNOWN):
        if scalar is None or len(arg) != parameter.size:
            return arg
        numbers = np.frombuffer(arg, scalar)
        return numbers[0] if len(numbers) == 1 else tuple(numbers)
    if space != "private" and not (isinstance(arg, bytes) and any(arg)):
        return None
    raise LabError(f"The capture did not see what was passed for `{parameter}`.")
