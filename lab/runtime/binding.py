"""A job made ready for a set of workers: built, checked and laid out."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import pyopencl as cl

from lab.records.errors import LabError
from lab.records.units import format_bytes
from lab.runtime import quirks
from lab.runtime.arguments import Use, match_arguments
from lab.runtime.geometry import Geometry, Limits, plan_geometry
from lab.runtime.job import Job
from lab.runtime.program import splittable
from lab.runtime.recorder import Recorder
from lab.runtime.signature import cannot_be_split
from lab.runtime.traits import Traits, pipe_parameter, scan
from lab.runtime.workers import Worker


@dataclass(frozen=True, eq=False)
class Binding:
    name: str
    traits: Traits
    uses: list[Use]
    values: dict[int, Any]  # the other arguments, by position
    geometry: Geometry
    whole_groups: bool  # the answer may depend on the size of the work-groups
    kernels: dict[Worker, cl.Kernel]  # this job's own: setting arguments is not thread-safe
    launched: set[object] = field(default_factory=set)  # shapes of launch met so far


def bind(job: Job, workers: Mapping[str, Worker], recorder: Recorder) -> Binding:
    """`workers` are by label."""
    source = job.kernel.assembled
    if pipe := pipe_parameter(source.text, job.kernel.name):
        raise cannot_be_split(pipe, "a pipe")
    text = splittable(source, job.global_size)
    kernels = {}
    for place, (label, worker) in enumerate(workers.items()):
        options = source.options + quirks.options_to_keep_apart(worker.device.handle, place)
        title = f"{job.kernel.name or 'kernel'} for {label}"
        program = worker.context.program(text, replace(source, options=options), recorder, title)
        name = job.kernel.pick_from(program.kernel_names)
        kernels[worker] = cl.Kernel(program.handle, name)

    parameters = program.signature(kernels[worker], worker.kernels, recorder)
    uses, values = match_arguments(name, parameters, job.args)
    for worker, kernel in kernels.items():
        _check_local_memory(worker, kernel, values)
        for position, value in values.items():
            try:
                quirks.set_argument(kernel, position, value)
            except cl.Error as error:
                parameter = parameters[position]
                raise LabError(
                    f"Argument {parameter.name!r} does not suit `{parameter}`."
                ) from error

    traits = scan(source.text, name)
    whole_groups = traits.asks_about_group or any(use.rows == "group" for use in uses)
    geometry = plan_geometry(job, uses, _limits(kernels), whole_groups)
    return Binding(name, traits, uses, values, geometry, whole_groups, kernels)


def _limits(kernels: Mapping[Worker, cl.Kernel]) -> Limits:
    info = cl.kernel_work_group_info
    handles = {worker.device.handle: kernel for worker, kernel in kernels.items()}
    required = max(
        tuple(kernel.get_work_group_info(info.COMPILE_WORK_GROUP_SIZE, device))
        for device, kernel in handles.items()
    )
    return Limits(
        required=required if any(required) else None,
        items=min(k.get_work_group_info(info.WORK_GROUP_SIZE, d) for d, k in handles.items()),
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
