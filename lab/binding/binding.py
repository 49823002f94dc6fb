"""A job made ready for a set of workers: built, checked and laid out."""

from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
import pyopencl as cl

from lab.binding.arguments import (
    ArrayArgument,
    can_change,
    kernel_value,
    match_arguments,
    view_of,
)
from lab.binding.geometry import (
    Asks,
    Geometry,
    Limits,
    has_uneven_groups,
    plan_geometries,
    style_of,
)
from lab.binding.usage import Usage, lay_out
from lab.compiler import rewriting
from lab.compiler.clang import Unreadable
from lab.compiler.kernel import Kernel
from lab.compiler.preprocessor import written_kernel_names
from lab.compiler.programs import BuiltProgram, Recipe, start_build
from lab.compiler.reading import ParsedKernel, read_kernel, start_reading
from lab.compiler.rewriting import Sizes
from lab.compiler.signature import IMAGE, SAMPLER, Parameter, cannot_be_split, described_in
from lab.devices import quirks
from lab.devices.discovery import Device, discover
from lab.devices.events import Phases
from lab.devices.guard import driver_calls
from lab.devices.pool import PROCESS_POOL, Worker
from lab.devices.threads import first_done
from lab.jobs.job import Image, Job
from lab.jobs.work import Step, at_step
from lab.memory.images import Sampler, layout_of, sampler_in
from lab.memory.store import BufferView
from lab.records.counts import Resources
from lab.records.errors import BuildError, LabError
from lab.records.launches import ImageLayout
from lab.records.names import demangled
from lab.records.trace import LARGE_GRID
from lab.records.units import format_bytes


@dataclass(eq=False)
class Binding:
    """It serves any job that differs from its own only in scalars that decide no address."""

    name: str  # as its author wrote it
    parameters: list[Parameter]
    usages: list[Usage]  # one for each array
    null_usages: list[Usage]  # of the pointers that get None or an empty array
    unreadable: str  # why the lab cannot tell what the kernel touches, if it cannot
    reading: ParsedKernel | None  # as the first device compiles it
    program_variables: list[str]  # in global memory, that the kernel may write
    values: dict[int, Any]  # the other arguments, by position, as the kernels have them
    given: dict[int, Any]  # the same as the job gave them, where that cannot change in place
    deciding: list[int]  # the positions of those that the usages depend on
    views: dict[int, BufferView]  # those of them that a chain may write
    steps: list[tuple[int, Parameter, Step]]  # those that change along a chain
    geometry: Geometry
    whole_groups: bool  # the answer may depend on the size of the work-groups
    has_barrier: bool  # or may have
    has_children: bool  # it enqueues kernels from the device
    why_whole: str  # why it can only be launched whole, if so
    images: dict[int, ImageLayout]  # by position
    may_wait: bool  # for another work-group, which must then be in the same launch
    shift_of: dict[int, int]  # for a pointer's position, that of the argument which moves it
    programs: dict[Worker, BuiltProgram]
    kernels: dict[Worker, cl.Kernel]  # its own: setting arguments is not thread-safe

    @property
    def arguments(self) -> list[ArrayArgument]:
        return [usage.argument for usage in self.usages]

    @property
    def takes_any_data(self) -> bool:
        """Whether no contents of its arrays could make it crash, or loop for ever."""
        footprints = [usage.footprint for usage in (*self.usages, *self.null_usages)]
        if not self.reading or self.reading.is_steered_by_data or self.has_children:
            return False
        return all(each and each.stays_inside for each in footprints)

    @property
    def depends_on_order(self) -> bool:
        """Whether it uses what an atomic returns, so that its results may come in any order."""
        return bool(
            self.reading and any(a.is_used for own in self.reading.atomics.values() for a in own)
        )

    def compared_as(self, argument: ArrayArgument) -> np.dtype[Any]:
        """An array of bytes counts as floats if those are all that the kernel stores in it."""
        if not self.reading or argument.element.itemsize > 1:
            return argument.element
        stored = self.reading.stored_floats(argument.positions)
        return (
            stored if stored and not argument.array.nbytes % stored.itemsize else argument.element
        )

    def take_values(self, job: Job) -> bool:
        """Give the kernels the job's scalars as they are now. Returns False if it cannot serve."""
        args, given = job.args, self.given
        fresh = {
            position: kernel_value(self.parameters[position], args[position])
            for position, known in given.items()
            if args[position] is not known
        }
        if any(fresh.get(i, self.values[i]) != self.values[i] for i in self.deciding if fresh):
            return False
        for position, value in fresh.items():
            given[position] = _UNKNOWN if can_change(args[position]) else args[position]
            self.values[position] = value
            for kernel in self.kernels.values():
                quirks.set_argument(kernel, position, value)
        return True

    def is_new_shape(self, worker: Worker, offset: Sizes, size: Sizes, local: Sizes) -> bool:
        """Whether a driver may compile again for a launch. It counts as made from now on."""
        launched = self.programs[worker].launched
        shape = self.name, worker.device, local, any(offset), max(size) < LARGE_GRID
        is_new = shape not in launched
        launched.add(shape)
        return is_new

    def resources(self) -> Resources:
        """What the built kernel needs on the first device."""
        worker, kernel = next(iter(self.kernels.items()))
        info, device = cl.kernel_work_group_info, worker.device.handle
        return Resources(
            kernel.get_work_group_info(info.LOCAL_MEM_SIZE, device),
            kernel.get_work_group_info(info.PRIVATE_MEM_SIZE, device),
            quirks.largest_group(kernel, device),
            kernel.get_work_group_info(info.PREFERRED_WORK_GROUP_SIZE_MULTIPLE, device),
        )

    def give_device_queue(self, size: int | None) -> None:
        if not self.has_children:
            return
        for worker, kernel in self.kernels.items():
            queue = worker.device_queue(size)
            for position, parameter in enumerate(self.parameters):
                if parameter.type_name == "queue_t":
                    kernel.set_arg(position, queue)


_UNKNOWN = object()


def refuse_without_device_enqueue(device: Device) -> None:
    if not device.max_device_events:
        able = [each.name for each in discover() if each.max_device_events]
        raise LabError(
            f"{device.name} ({device.driver}) has no device-side enqueue. A lab.Chain with "
            "how='ahead' enqueues from the host without waiting, and is usually as fast."
            + (f" {able[0]} does have it." if able else "")
        )


def read_ahead(job: Job) -> None:
    """Have clang begin on the kernel, so that it works while the drivers do."""
    kernel = job.kernel
    names = {kernel.name} if kernel.name else {*written_kernel_names(kernel.assembled.text)}
    if len(names) == 1 and style_of(job):
        start_reading(kernel.assembled, *names)


def start_builds(
    job: Job, workers: Iterable[Worker], copied: tuple[str, Sequence[int]] | None = None
) -> dict[Worker, Future[BuiltProgram]]:
    """copied: the kernel's name and the pointers to shift, if it may need copies."""
    source, style = job.kernel.assembled, style_of(job)
    long_size = job.global_size if style == "long" else None
    futures = {}
    for worker in workers:
        if source.enqueues:
            refuse_without_device_enqueue(worker.device)
        if source.is_spirv and not quirks.takes_spirv(worker.device.handle):
            raise BuildError(f"{worker.device.name} ({worker.device.driver}) does not take SPIR-V.")
        apart = worker.owner.own_options
        if style and has_uneven_groups(job) and quirks.takes_uneven_groups(worker.device.handle):
            apart += ("-DLAB_UNEVEN_GROUPS",)
        count = copied and not source.binary and (worker.device.replicas or len(copied[1]) > 0)
        copies = (copied[0], int(count), tuple(copied[1])) if copied and count else None
        built = source.with_options(apart) if apart else source
        futures[worker] = start_build(worker.context, Recipe(built, style, long_size, copies))
    return futures


def bind(
    job: Job,
    workers: Iterable[Worker],
    phases: Phases,
    in_chain: bool = False,
    windowed: Iterable[int] = (),
    trusts_declarations: bool = False,
) -> Binding:
    """Build a job's kernel for each worker, and match its arguments.

    windowed: the positions of the pointers that each launch must be able to move.
    trusts_declarations: even those that are certainly false, so that `verify` can show the harm.
    """
    source, workers = job.kernel.assembled, list(workers)
    name = job.kernel.name or _name(job, _built(job, workers[:1], None, phases))
    viewed = {i: view_of(arg) for i, arg in enumerate(job.args) if not isinstance(arg, Image)}
    shifts = {i: own.offset for i, own in viewed.items() if own and own.offset}
    if shifts and source.binary:
        raise LabError("A binary's pointers cannot start inside a buffer. Pass whole arrays.")
    by_value = rewriting.values_of(source.text, name) if shifts else set()
    shifts = {i: shifts[i] for i in sorted(shifts.keys() - by_value)}
    shifts |= dict.fromkeys(sorted(windowed), 0)
    programs = _built(job, workers, (name, list(shifts)), phases)
    name = _name(job, programs) if job.kernel.name else name
    entries = {w: _entry(own, name, w, bool(shifts)) for w, own in programs.items()}
    kernels = {w: programs[w].kernel(entry) for w, entry in entries.items()}

    parameters, readings, unreadable = _read(job, name, programs, phases)
    arguments, values = match_arguments(
        demangled(name), parameters, (at_step(job, 0) if in_chain else job).args
    )
    shift_of = {position: len(parameters) + i for i, position in enumerate(shifts)}
    shifted = {shift_of[position]: np.int64(offset) for position, offset in shifts.items()}
    limits = [_limits(own, entries[worker], worker.device) for worker, own in programs.items()]
    for (worker, kernel), (_, local_bytes) in zip(kernels.items(), limits, strict=True):
        _check_local_memory(worker.device, local_bytes, values)
        _set_arguments(kernel, worker, parameters, values | shifted)

    may_wait = any(a.may_wait for r in readings for own in r.atomics.values() for a in own)
    hides_atomics = not readings and any(w in source.all_text for w in ("atom", "__sync"))
    whole_groups = not readings or any(each.asks_about_group for each in readings)
    whole_groups |= any(argument.rows == "group" for argument in arguments)
    asks_range = not readings or any(each.asks_about_range for each in readings)
    is_one_launch = may_wait or any(each.chunk_shows for each in readings)  # with no remainder
    asks = Asks(whole_groups or is_one_launch, asks_range)
    geometries = plan_geometries(job, arguments, Limits.of([own for own, _ in limits]), asks)
    fixed = [
        i for i, v in values.items() if isinstance(v, bytes) and not isinstance(job.args[i], Step)
    ]
    views = {i: arg for i in fixed if isinstance(arg := job.args[i], BufferView)}
    scalars = {i: values[i] for i in fixed if i not in views}
    empty = [
        ArrayArgument((parameters[i].name,), (i,), np.empty(0, np.uint8), np.dtype(np.uint8))
        for i, value in values.items()
        if value is None and parameters[i].space == "global"
    ]
    with phases.timing("setup", f"find what {name} touches"):
        question = parameters, arguments + empty, geometries, scalars, trusts_declarations
        try:
            if geometries[0].is_uneven and whole_groups:
                raise Unreadable("its last groups are smaller than the others")
            geometry, usages, deciding = lay_out(readings, *question)
        except Unreadable as reason:
            unreadable, (geometry, usages, deciding) = str(reason), lay_out([], *question)
            hides_atomics = any(own for each in readings for own in each.atomics.values())
    if hides_atomics:
        usages = [replace(each, may_have_atomics=True) for each in usages]
    if geometry.launches_as != "long":
        is_coded = geometry.launches_as == "described" and geometry.axis > 0
        highest = max(*job.global_size, geometry.total << rewriting.CODE_BITS * is_coded)
        for worker in workers:
            quirks.refuse_ids_that_would_wrap(worker.device.handle, (highest,))
    variables = [variable for each in readings for variable in each.program_variables]
    for program in programs.values() if variables else ():
        program.holds_state = True
    images = _images(job, parameters, readings)
    return Binding(
        name=demangled(name),
        parameters=parameters,
        usages=usages[: len(arguments)],
        null_usages=usages[len(arguments) :],
        unreadable=unreadable,
        reading=None if unreadable else readings[0],
        program_variables=variables,
        values=values,
        given={i: _UNKNOWN if can_change(job.args[i]) else job.args[i] for i in fixed},
        deciding=sorted(deciding & scalars.keys()),
        views=views,
        steps=[(i, parameters[i], arg) for i, arg in enumerate(job.args) if isinstance(arg, Step)],
        geometry=geometry,
        whole_groups=whole_groups,
        has_barrier=not readings or any(each.has_barrier for each in readings),
        has_children=source.enqueues,
        why_whole=_why_whole(job.kernel, readings, unreadable, arguments),
        images=images,
        may_wait=may_wait or (not readings and hides_atomics and len(workers) == 1),
        shift_of=shift_of,
        programs=programs,
        kernels=kernels,
    )


def _images(
    job: Job, parameters: Sequence[Parameter], readings: Sequence[ParsedKernel]
) -> dict[int, ImageLayout]:
    layouts = {}
    for position, (parameter, arg) in enumerate(zip(parameters, job.args, strict=True)):
        if isinstance(arg, Image):
            array = view.array if (view := view_of(arg)) else arg.array
            kind = parameter.type_name if parameter.space == IMAGE else arg.kind
            calls = {call for each in readings for call in each.calls_with(position)}
            layouts[position] = layout_of(parameter.name, array, kind, arg.format, calls)
    return layouts


def _why_whole(
    kernel: Kernel, readings: Sequence[ParsedKernel], unreadable: str, arrays: list[ArrayArgument]
) -> str:
    source = kernel.assembled
    if kernel.runs_whole:
        return "it enqueues other kernels" if source.enqueues else "it is a binary with no source"
    if written := [each.name for each in arrays if each.is_image and each.writes]:
        return f"it writes the image {written[0]!r}"
    if source.is_spirv and (unreadable or readings[0].chunk_shows):
        call = unreadable or f"it calls {readings[0].chunk_shows[0] or 'an unknown function'}"
        return f"it is SPIR-V, and a chunk might not act as in the whole launch, as {call}"
    return ""


@driver_calls()
def parameters_of(job: Job, device: Device) -> list[Parameter]:
    """The parameters of a job's kernel, whatever its arguments are."""
    programs = _built(job, [PROCESS_POOL.worker(device, Phases())], None, Phases())
    return _read(job, _name(job, programs), programs, Phases())[0]


def _built(
    job: Job, workers: Sequence[Worker], copied: tuple[str, Sequence[int]] | None, phases: Phases
) -> dict[Worker, BuiltProgram]:
    read_ahead(job)
    futures = start_builds(job, workers, copied)
    for worker, future in futures.items():
        if not future.done():
            with phases.timing("build", f"{job.kernel.title} for {worker.device.name}"):
                first_done([future])
    return {worker: future.result() for worker, future in futures.items()}


def _name(job: Job, programs: Mapping[Worker, BuiltProgram]) -> str:
    return [job.kernel.pick_from(each.kernel_names) for each in programs.values()][-1]


def _entry(program: BuiltProgram, name: str, worker: Worker, is_shifted: bool) -> str:
    """The kernel, or the copy of it, that a worker runs. A binary may have only copies."""
    copy, names = rewriting.copy_name(name, worker.device.replica), program.kernel_names
    if copy in names and (is_shifted or worker.device.replicas or name not in names):
        return copy
    if is_shifted:
        raise rewriting.hidden_definition(name)
    return name if name in names else rewriting.copy_name(name, 0)


def _read(
    job: Job, name: str, programs: Mapping[Worker, BuiltProgram], phases: Phases
) -> tuple[list[Parameter], list[ParsedKernel], str]:
    """The kernel's parameters, its distinct readings, and the reason if there are none."""
    (worker, program), *_ = programs.items()
    entry = name if name in program.kernel_names else _entry(program, name, worker, False)
    parameters = program.signature(entry, asks_types=False)
    with phases.timing("setup", f"read {demangled(name)}"):
        ways = dict.fromkeys((each.marks, each.address_bits) for each in programs.values())
        found = list(dict.fromkeys(read_kernel(job.kernel.assembled, name, *way) for way in ways))
    readings = [each for each in found if isinstance(each, ParsedKernel)]
    if any(len(each.function.parameters) != len(parameters) for each in readings):
        return program.signature(entry, True), [], "clang and the driver find different parameters"
    if reason := next((str(each) for each in found if isinstance(each, Unreadable)), ""):
        return program.signature(entry, True), [], reason
    return _described(program, entry, tuple(readings)), readings, ""


@lru_cache(maxsize=256)
def _described(
    program: BuiltProgram, name: str, readings: tuple[ParsedKernel, ...]
) -> list[Parameter]:
    """A kernel's parameters, with the facts that the driver does not give."""
    for position in readings[0].function.pipes():
        raise cannot_be_split(program.signature(name, False)[position].name, "a pipe")
    parameters = program.signature(name, False)
    if readings[0].is_spirv:  # drivers say little of it, and not all the same
        parameters = described_in(readings[0].function)
    return with_facts(parameters, readings)


def with_facts(
    parameters: Sequence[Parameter], readings: Sequence[ParsedKernel]
) -> list[Parameter]:
    return [
        replace(
            each,
            may_be_written=any(i in own.written for own in readings),
            alignment=max(own.alignments.get(i, 1) for own in readings),
            **readings[0].types.get(i, {}),
        )
        if each.space not in (IMAGE, SAMPLER)
        else each
        for i, each in enumerate(parameters)
    ]


def _set_arguments(
    kernel: cl.Kernel, worker: Worker, parameters: list[Parameter], values: dict[int, Any]
) -> None:
    for position, value in values.items():
        value = sampler_in(worker.context.handle, value) if isinstance(value, Sampler) else value
        if position < len(parameters) and parameters[position].type_name == "queue_t":
            continue
        try:
            quirks.set_argument(kernel, position, value)
        except cl.Error as error:
            parameter = parameters[position]
            raise LabError(f"Argument {parameter.name!r} does not suit `{parameter}`.") from error


@lru_cache(maxsize=256)
def _limits(program: BuiltProgram, entry: str, device: Device) -> tuple[Limits, int]:
    """What a kernel allows as a work-group, and the bytes of local memory that it declares."""
    kernel, info, handle = (
        program.kernel(entry),
        cl.kernel_work_group_info,
        device.handle,
    )
    required = tuple(kernel.get_work_group_info(info.COMPILE_WORK_GROUP_SIZE, handle))
    items, sides = quirks.largest_group(kernel, handle), tuple(handle.max_work_item_sizes)
    abilities = device.kind == "cpu", quirks.takes_uneven_groups(handle)
    limits = Limits(required if any(required) else None, items, sides, *abilities)
    return limits, kernel.get_work_group_info(info.LOCAL_MEM_SIZE, handle)


def _check_local_memory(device: Device, needed: int, values: Mapping[int, Any]) -> None:
    needed += sum(value.size for value in values.values() if isinstance(value, cl.LocalMemory))
    if needed > device.local_memory:
        raise LabError(
            f"The kernel needs {format_bytes(needed)} of local memory, but {device.name} has "
            f"{format_bytes(device.local_memory)}. Use smaller work-groups or tiles."
        )
