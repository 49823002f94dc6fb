"""how="device": a generated parent kernel enqueues a chain's kernels from the device.

A device promises only 1,024 events, and a parent that enqueues itself again overflows in the end.
So the host launches one parent for each batch of repetitions, and each child waits for the one
before it.
"""

from collections.abc import Sequence
from functools import partial
from string import Template
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from lab.compiler.building import internal_source
from lab.compiler.c_text import code_of, macros_of
from lab.compiler.programs import program_for
from lab.compiler.source import Source
from lab.devices import quirks
from lab.devices.discovery import Device
from lab.devices.recorder import Call, Log, Recorder
from lab.engine.station import Station
from lab.engine.throttle import Throttle
from lab.jobs.binding import refuse_without_device_enqueue
from lab.jobs.geometry import Geometry
from lab.jobs.values import kernel_value
from lab.jobs.work import Chain, step_value
from lab.records.errors import BuildError, LabError, RunError
from lab.records.plan import Plan

_USUAL_CHILDREN = 100  # for one parent
_CHILD_BYTES = 256  # in the device's queue, besides its arguments; a guess, as no driver says
_CODES = {
    -5: "CLK_OUT_OF_RESOURCES",
    -51: "CLK_INVALID_ARG_SIZE",
    -57: "CLK_INVALID_EVENT_WAIT_LIST",
    -100: "CLK_EVENT_ALLOCATION_FAILURE",
    -101: "CLK_ENQUEUE_FAILURE",
    -102: "CLK_INVALID_QUEUE",
    -160: "CLK_INVALID_NDRANGE",
    -161: "CLK_DEVICE_QUEUE_FULL",
}
_FIXED_ARGUMENTS = 3  # failure, first, end


class _Argument(NamedTuple):
    type_name: str
    name: str
    value: Any


def refuse_unfit_devices(devices: Sequence[Device]) -> None:
    if len(devices) > 1:
        raise LabError("how='device' runs on one device. Choose one, or use how='ahead'.")
    refuse_without_device_enqueue(devices[0])


class Launcher:
    def __init__(
        self, chain: Chain, stations: list[Station], plan: Plan, recorder: Recorder
    ) -> None:
        self._worker, self._repeat = stations[0].worker, chain.repeat
        self._names = [station.binding.name for station in stations]
        self._queue_size = plan.queue_size
        self._arguments: dict[object, _Argument] = {}
        children = [self._child(place, station) for place, station in enumerate(stations)]
        self._wanted, self._batch = plan.batch, self._fitting_batch(plan.batch)
        self._failure = self._memory(np.zeros(3, np.int32))
        self._kernel = self._build(chain, children, recorder)
        for position, argument in enumerate(self._arguments.values(), _FIXED_ARGUMENTS):
            quirks.set_argument(self._kernel, position, argument.value)
        self._kernel.set_arg(0, self._failure)

    def run(self, log: Log, throttle: Throttle) -> None:
        queue, failure = self._worker.kernels, np.zeros(3, np.int32)
        if self._wanted and self._batch < self._wanted:
            log.recorder.notes.append(
                f"batch={self._wanted} would overflow the device's queue or events, so it is "
                f"{self._batch}"
            )
        self._worker.device_queue(self._queue_size)
        cl.enqueue_copy(queue, self._failure, failure)
        launch = partial(cl.enqueue_nd_range_kernel, queue, self._kernel, (1,), (1,))
        call = Call(launch, "parent", f"{self._batch} × {', '.join(dict.fromkeys(self._names))}")
        for first in range(0, self._repeat, self._batch):
            self._kernel.set_arg(1, np.uint32(first))
            self._kernel.set_arg(2, np.uint32(min(first + self._batch, self._repeat)))
            event = log.enqueue(call)
            queue.flush()
            throttle.window_ends(event)
            log.settle(len(log.pending) - 1)  # an event may keep its children alive
        throttle.wait(event)
        cl.enqueue_copy(queue, failure, self._failure)
        code, step, job = failure.tolist()
        if code:
            raise RunError(
                f"The device could not enqueue {self._names[job]} (job {job}) at step {step}: "
                f"{_CODES.get(code, 'an unknown status')} ({code}). The arrays are incomplete. "
                "Try a smaller batch=, a larger queue_size=, or how='ahead'."
            )

    def _child(self, place: int, station: Station) -> str:
        binding = station.binding
        quirks.refuse_ids_that_would_wrap(self._worker.device.handle, binding.geometry.global_size)
        arrays = {position: held for held in station.arrays for position in held.argument.positions}
        steps = {position: step for position, _, step in binding.steps}
        passed, block, sizes = [], [], []
        for position, parameter in enumerate(binding.parameters):
            value, own = binding.values.get(position), (place, position)
            if held := arrays.get(position):
                shared = held.store, parameter.space
                name = self._argument(shared, f"{parameter.space} char *", held.copy.memory)
                passed.append(f"({parameter.space} void *)({name} + {held.argument.offset}UL)")
            elif position in steps:
                table = bytearray()
                for index in range(self._repeat):
                    table += kernel_value(parameter, step_value(steps[position], index))
                pointer = f"global const {parameter.type_name} *"
                passed.append(f"{self._argument(own, pointer, self._memory(table))}[lab_step]")
            elif isinstance(value, cl.LocalMemory):
                block.append(f"local void *lab_local{position}")
                sizes.append(f", {value.size}u")
                passed.append(f"lab_local{position}")
            elif value is None:
                passed.append("0")
            else:
                passed.append(self._argument(own, parameter.type_name, value))
        body = f"^({', '.join(block) or 'void'}) {{ {binding.name}({', '.join(passed)}); }}"
        declared, ndrange = _range(binding.geometry)
        return f"{{ {declared} LAB_ENQUEUE({place}, {ndrange}, {body}{''.join(sizes)}) }}"

    def _argument(self, key: object, type_name: str, value: Any) -> str:
        """The name of the parent's parameter for it."""
        new = _Argument(type_name, f"lab_argument{len(self._arguments)}", value)
        return self._arguments.setdefault(key, new).name

    def _memory(self, contents: Any) -> cl.Buffer:
        return cl.Buffer(self._worker.context.handle, cl.mem_flags.COPY_HOST_PTR, hostbuf=contents)

    def _fitting_batch(self, wanted: int | None) -> int:
        device, jobs = self._worker.device, len(self._names)
        size = self._worker.device_queue_size(self._queue_size)
        room = min(device.max_device_events, size // (_CHILD_BYTES + 16 * len(self._arguments)))
        if room < jobs:
            raise LabError(
                f"{device.name} has room for {room} kernels in its queue, and one repetition has "
                f"{jobs}. Raise queue_size=, or use how='ahead'."
            )
        return min(wanted or max(_USUAL_CHILDREN // jobs, 1), room // jobs)

    def _build(self, chain: Chain, children: list[str], recorder: Recorder) -> cl.Kernel:
        sources = list(dict.fromkeys(job.kernel.assembled for job in chain.jobs))
        if any(source.binary for source in sources):
            raise LabError("how='device' needs the kernels' source. Use how='ahead' for a binary.")
        pieces = []
        for source in sources:  # one's macros must not reach the next
            pieces += [source.text, *(f"#undef {m.name}" for m in macros_of(code_of(source.text)))]
        parent = Template(internal_source("launcher")).substitute(
            arguments="".join(
                f", {each.type_name} {each.name}" for each in self._arguments.values()
            ),
            children="\n".join(children),
        )
        text = "\n".join([*pieces, '#line 1 "<launcher>"', parent])
        options = tuple(option for source in sources for option in source.options)
        files = tuple(file for source in sources for file in source.files)
        together = Source(text, options, files)
        try:
            program = program_for(self._worker.context, text, together, recorder, "launcher")
        except BuildError as error:
            error.args = (f"how='device' builds all of a chain's sources as one. {error}",)
            raise
        return cl.Kernel(program.handle, "lab_launcher")


def _range(geometry: Geometry) -> tuple[str, str]:
    """The declaration of a launch's sizes, and its ndrange."""
    whole = ", ".join(map(str, geometry.global_size))
    group = ", ".join(map(str, geometry.local_size))
    dimensions = len(geometry.global_size)
    sizes = "lab_whole, lab_group" if dimensions > 1 else "*lab_whole, *lab_group"
    return (
        f"size_t lab_whole[] = {{{whole}}}, lab_group[] = {{{group}}};",
        f"ndrange_{dimensions}D({sizes})",
    )
