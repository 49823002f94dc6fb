"""A job made ready for a set of workers: built, checked and laid out."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyopencl as cl

from lab.compiler.branches import marked
from lab.compiler.building import splittable
from lab.compiler.c_text import pipe_parameter
from lab.compiler.kernel_copies import copy_name, with_copies
from lab.compiler.programs import Program, program_for
from lab.compiler.reading import Reading
from lab.compiler.signature import Parameter, cannot_be_split
from lab.compiler.source import Source
from lab.devices import quirks
from lab.devices.discovery import Device, Devices, discover
from lab.devices.guard import driver_calls
from lab.devices.pool import PROCESS_POOL, Worker
from lab.devices.recorder import Recorder
from lab.jobs.arguments import ArrayArgument, match_arguments, view_of
from lab.jobs.geometry import Geometry, Limits, plan_geometries
from lab.jobs.inference import Inference
from lab.jobs.job import Job
from lab.jobs.usage import Usage
from lab.jobs.values import can_change, kernel_value
from lab.jobs.work import Step, at_step
from lab.memory.store import BufferView
from lab.records.census import Resources
from lab.records.errors import BuildError, LabError
from lab.records.units import format_bytes


@dataclass(frozen=True, eq=False)
class Binding:
    name: str
    parameters: list[Parameter]
    usages: list[Usage]  # one for each array
    null_usages: list[Usage]  # of the pointers that get None or an empty array
    unreadable: str  # why the lab cannot tell what the kernel touches, if it cannot
    reading: Reading | None
    program_variables: list[str]  # in global memory, that the kernel may write
    values: dict[int, Any]  # the other arguments, by position
    changing: dict[int, Any]  # those of them that can be changed in place, as they were given
    deciding: dict[int, bytes]  # the values that those had, if the usages depend on them
    steps: list[tuple[int, Parameter, Step]]  # those that change along a chain
    geometry: Geometry
    whole_groups: bool  # the answer may depend on the size of the work-groups
    has_barrier: bool  # or may have
    has_children: bool  # it enqueues kernels from the device
    is_whole: bool  # it can only be launched whole
    shift_of: dict[int, int]  # for a pointer's position, that of the argument which moves it
    kernels: dict[Worker, cl.Kernel]  # this job's own: setting arguments is not thread-safe
    launched: set[object] = field(default_factory=set)  # shapes of launch met so far

    @property
    def arguments(self) -> list[ArrayArgument]:
        return [usage.argument for usage in self.usages]

    def read_values(self) -> None:
        """Pass on what the user has changed in place since the last run."""
        for position, arg in self.changing.items():
            self.values[position] = value = kernel_value(self.parameters[position], arg)
            for kernel in self.kernels.values():
                quirks.set_argument(kernel, position, value)

    @property
    def is_outdated(self) -> bool:
        """Whether the user has changed in place a scalar that decides what the kernel touches."""
        return any(
            kernel_value(self.parameters[position], self.changing[position]) != value
            for position, value in self.deciding.items()
        )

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


def refuse_without_device_enqueue(device: Device) -> None:
    if not device.max_device_events:
        able = [each.name for each in discover() if each.max_device_events]
        raise LabError(
            f"{device.name} ({device.driver}) has no device-side enqueue. A lab.Chain with "
            "how='ahead' enqueues from the host without waiting, and is usually as fast."
            + (f" {able[0]} does have it." if able else "")
        )


def bind(
    job: Job,
    workers: Mapping[int, Worker],
    recorder: Recorder,
    in_chain: bool,
    windowed: Iterable[int] = (),
    trusts_declarations: bool = False,
) -> Binding:
    """Build a job's kernel for each worker, and match its arguments.

    workers: by their index among the recorder's devices.
    windowed: the positions of the pointers that each launch must be able to move.
    trusts_declarations: even those that are certainly false, so that `verify` can show the harm.
    """
    source = job.kernel.assembled
    if pipe := pipe_parameter(source.text, job.kernel.name):
        raise cannot_be_split(pipe, "a pipe")
    shifts = {
        i: view.offset for i, arg in enumerate(job.args) if (view := view_of(arg)) and view.offset
    }
    shifts |= dict.fromkeys(sorted(windowed), 0)
    if shifts and source.binary:
        raise LabError("A binary's pointers cannot start inside a buffer. Pass whole arrays.")
    kernels, programs = {}, []
    owners = list(dict.fromkeys(worker.owner for worker in workers.values()))
    for index, worker in workers.items():
        if source.enqueues:
            refuse_without_device_enqueue(worker.device)
        apart = quirks.options_to_keep_apart(worker.device.handle, owners.index(worker.owner))
        own = replace(source, options=source.options + apart)
        program, name, entry = _built(job, own, worker, list(shifts), index, recorder)
        kernels[worker] = cl.Kernel(program.handle, entry)
        programs.append(program)

    original = cl.Kernel(program.handle, name) if shifts else kernels[worker]
    signature = program.signature(original, worker.kernels, recorder)
    inference = Inference(
        (p.reading(name, source, signature, recorder) for p in programs), signature, source
    )
    parameters = inference.parameters
    arguments, values = match_arguments(
        name, parameters, (at_step(job, 0) if in_chain else job).args
    )
    shift_of = {position: len(parameters) + i for i, position in enumerate(shifts)}
    shifted = {shift_of[position]: np.int64(offset) for position, offset in shifts.items()}
    for worker, kernel in kernels.items():
        _check_local_memory(worker, kernel, values)
        _set_arguments(kernel, parameters, values | shifted)

    steps = [(i, parameters[i], arg) for i, arg in enumerate(job.args) if isinstance(arg, Step)]
    whole_groups = inference.asks_about_group or any(
        argument.rows == "group" for argument in arguments
    )
    geometries = plan_geometries(
        job, arguments, _limits(kernels), whole_groups or job.kernel.runs_whole
    )
    changing = {i: job.args[i] for i, v in values.items() if v and can_change(job.args[i])}
    scalars = {  # but for those that a chain may change as it goes
        i: value
        for i, value in values.items()
        if isinstance(value, bytes) and not isinstance(job.args[i], Step | BufferView)
    }
    empty = [
        ArrayArgument((parameters[i].name,), (i,), np.empty(0, np.uint8), np.dtype(np.uint8))
        for i, value in values.items()
        if value is None and parameters[i].space == "global"
    ]
    with recorder.phase("setup", f"find what {name} touches"):
        geometry, usages = inference.layout(
            arguments + empty, geometries, scalars, trusts_declarations
        )
    if not geometry.is_shortened:
        for worker in workers.values():
            quirks.refuse_ids_that_would_wrap(worker.device.handle, job.global_size)
    return Binding(
        name=name,
        parameters=parameters,
        usages=usages[: len(arguments)],
        null_usages=usages[len(arguments) :],
        unreadable=inference.unreadable,
        reading=inference.reading,
        program_variables=inference.program_variables,
        values=values,
        changing=changing,
        deciding={i: scalars[i] for i in inference.depends_on & scalars.keys() & changing.keys()},
        steps=steps,
        geometry=geometry,
        whole_groups=whole_groups,
        has_barrier=inference.has_barrier,
        has_children=source.enqueues,
        is_whole=job.kernel.runs_whole,
        shift_of=shift_of,
        kernels=kernels,
    )


@driver_calls()
def parameters_of(job: Job, device: Device) -> list[Parameter]:
    """The parameters of a job's kernel, whatever its arguments are."""
    recorder, source = Recorder(), job.kernel.assembled
    recorder.devices = Devices([device])
    worker = PROCESS_POOL.worker(device, (device,), recorder)
    program, name, entry = _built(job, source, worker, (), 0, recorder)
    signature = program.signature(cl.Kernel(program.handle, entry), worker.kernels, recorder)
    return Inference(
        [program.reading(name, source, signature, recorder)], signature, source
    ).parameters


def _built(
    job: Job, source: Source, worker: Worker, shifted: Sequence[int], index: int, recorder: Recorder
) -> tuple[Program, str, str]:
    """A worker's program, the kernel's name, and that of the copy of it which the worker runs."""

    def build_from(text: str, name: str, copies: int) -> Program:
        text = with_copies(text, name, copies, shifted) if copies else text
        text = text if job.kernel.runs_whole else splittable(text, job.global_size)
        title = f"{name} for {recorder.devices.labels[index]}"
        return program_for(worker.context, text, source, recorder, title)

    def build(name: str, copies: int = 0) -> Program:
        if not job.kernel.runs_whole:
            with suppress(BuildError):  # whose message must be about the user's text alone
                return build_from(marked(source.text), name, copies)
        return build_from(source.text, name, copies)

    name = job.kernel.name or job.kernel.pick_from(build("kernel").kernel_names)
    copies = 0 if source.binary else worker.device.replicas or bool(shifted)
    program = build(name, copies)
    if job.kernel.name:
        name = job.kernel.pick_from(program.kernel_names)
    entry = copy_name(name, worker.device.replica)
    if not (copies or (source.binary and entry in program.kernel_names)):
        entry = name if name in program.kernel_names else copy_name(name, 0)
    return program, name, entry


def _set_arguments(kernel: cl.Kernel, parameters: list[Parameter], values: dict[int, Any]) -> None:
    for position, value in values.items():
        if position < len(parameters) and parameters[position].type_name == "queue_t":
            continue
        try:
            quirks.set_argument(kernel, position, value)
        except cl.Error as error:
            parameter = parameters[position]
            raise LabError(f"Argument {parameter.name!r} does not suit `{parameter}`.") from error


def _limits(kernels: Mapping[Worker, cl.Kernel]) -> Limits:
    info = cl.kernel_work_group_info
    handles = {worker.device.handle: kernel for worker, kernel in kernels.items()}
    required = max(
        tuple(kernel.get_work_group_info(info.COMPILE_WORK_GROUP_SIZE, device))
        for device, kernel in handles.items()
    )
    return Limits(
        required=required if any(required) else None,
        items=min(quirks.largest_group(kernel, device) for device, kernel in handles.items()),
        per_dimension=tuple(map(min, zip(*(d.max_work_item_sizes for d in handles), strict=False))),
        only_cpus=all(worker.device.kind == "cpu" for worker in kernels),
    )


def _check_local_memory(worker: Worker, kernel: cl.Kernel, values: Mapping[int, Any]) -> None:
    device = worker.device
    needed = kernel.get_work_group_info(cl.kernel_work_group_info.LOCAL_MEM_SIZE, device.handle)
    needed += sum(value.size for value in values.values() if isinstance(value, cl.LocalMemory))
    if needed > device.local_memory:
        raise LabError(
            f"The kernel needs {format_bytes(needed)} of local memory, but {device.name} has "
            f"{format_bytes(device.local_memory)}. Use smaller work-groups or tiles."
        )
