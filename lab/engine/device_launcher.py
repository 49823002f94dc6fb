"""how="device": a generated parent kernel enqueues a chain's kernels from the device.

A device promises only 1,024 events, and a parent that enqueues itself again overflows in the end.
So the host launches one parent for each batch of repetitions, and each child waits for the one
before it.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from string import Template
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import pyopencl as cl

from lab.binding.arguments import kernel_value
from lab.binding.binding import refuse_without_device_enqueue
from lab.binding.geometry import Geometry
from lab.compiler.preprocessor import macro_names
from lab.compiler.programs import Recipe, start_build
from lab.compiler.source import Source
from lab.devices import quirks
from lab.devices.discovery import Device
from lab.devices.events import CommandLabel, Phases
from lab.devices.threads import first_done
from lab.engine.builder import Builder
from lab.engine.commands import Command
from lab.engine.placement import Placement
from lab.engine.request import Request
from lab.engine.task import Task
from lab.jobs.job import Image
from lab.jobs.work import Chain, step_value
from lab.memory.store import Extent
from lab.records.errors import BuildError, LabError
from lab.records.files import internal_source
from lab.records.trace import Chunk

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
    value: Callable[[], Any]  # asked at each launch, as the user may have changed it


def refuse_unfit_devices(devices: Sequence[Device]) -> None:
    if len(devices) > 1:
        raise LabError("how='device' runs on one device. Choose one, or use how='ahead'.")
    refuse_without_device_enqueue(devices[0])


class Launcher:
    """One chain's parent kernel. To the executor, each launch of it is a repetition."""

    @classmethod
    def of(cls, chain: Chain, placement: Placement, request: Request) -> "Launcher":
        """Made once for each placement, and readied for this run."""
        plan, launchers = request.plan, _launchers.setdefault(placement, {})
        key = plan.batch, plan.queue_size, chain.repeat, chain.until and chain.until.every
        if key not in launchers:
            launchers[key] = cls(chain, placement, request)
        launcher = launchers[key]
        launcher._worker.device_queue(plan.queue_size)
        cl.enqueue_copy(launcher._worker.kernels, launcher._failure, np.zeros(3, np.int32))
        if plan.batch and launcher._batch < plan.batch:
            request.recording.notes.append(
                f"batch={plan.batch} would overflow the device's queue or events, so it is "
                f"{launcher._batch}"
            )
        return launcher

    def __init__(self, chain: Chain, placement: Placement, request: Request) -> None:
        ((self._index, self._worker),) = placement.workers.items()
        self._tasks, self._queue_size = placement.tasks, request.plan.queue_size
        self._repeat, self._every = chain.repeat, chain.until.every if chain.until else chain.repeat
        self._names = [task.binding.name for task in self._tasks]
        self._bound = [
            placement.bound(t, self._index, request.recording.phases) for t in self._tasks
        ]
        if any(bound.values for bound in self._bound):
            raise LabError(
                "A job takes by value an array that the chain writes, and only the host can pass "
                "that on. Take it through a pointer, or use how='ahead'."
            )
        self._arguments: dict[object, _Argument] = {}
        children = [self._child(place, task) for place, task in enumerate(self._tasks)]
        self._batch = self._fitting_batch(request.plan.batch)
        self._failure = self._memory(np.zeros(3, np.int32))
        self._kernel = self._build(chain, children, request.recording.phases)
        self._kernel.set_arg(0, self._failure)

    def end_after(self, first: int) -> int:
        """Where the batch that starts at repetition `first` ends."""
        return min(first + self._batch, (first // self._every + 1) * self._every, self._repeat)

    def lower(self, builder: Builder) -> None:
        builder.is_serial, reads, writes = True, [], []
        for task, bound in zip(self._tasks, self._bound, strict=True):
            for access, copy in zip(task.accesses, bound.copies, strict=True):
                reads += [Extent(access.store, copy, box) for box in access.inputs(access.whole)]
                writes += [Extent(access.store, copy, box) for box in access.whole.written]
        builder.open_chunk(Chunk(0, self._index, 0, self._tasks[0].total))
        builder.to_device(self._index, reads)
        channel, queue = builder.queue_for(self._index, "kernels")
        name = f"{self._batch} × {', '.join(dict.fromkeys(self._names))}"
        run = partial(cl.enqueue_nd_range_kernel, channel.queue, self._kernel, (1,), (1,))
        label, undo = CommandLabel(self._index, "parent", name, 0, queue), builder.written(writes)
        builder.add(Command(channel, label, run, [self._set_arguments], undo), reads, writes)
        builder.close_chunk()

    def failure(self) -> tuple[int, str] | None:
        """The step that could not be enqueued, if any, with a message. The device must be idle."""
        cl.enqueue_copy(self._worker.kernels, found := np.zeros(3, np.int32), self._failure)
        code, step, job = found.tolist()
        if not code:
            return None
        return step * len(self._tasks) + job, (
            f"The device could not enqueue {self._names[job]} (job {job}) at step {step}: "
            f"{_CODES.get(code, 'an unknown status')} ({code}). Try a smaller batch=, a larger "
            "queue_size=, or how='ahead'."
        )

    def _set_arguments(self, first: int) -> None:
        self._kernel.set_arg(1, np.uint32(first))
        self._kernel.set_arg(2, np.uint32(self.end_after(first)))
        for position, argument in enumerate(self._arguments.values(), _FIXED_ARGUMENTS):
            quirks.set_argument(self._kernel, position, argument.value())

    def _child(self, place: int, task: Task) -> str:
        binding, held = task.binding, zip(task.accesses, self._bound[place].copies, strict=True)
        quirks.refuse_ids_that_would_wrap(self._worker.device.handle, binding.geometry.global_size)
        arrays = {
            i: (each, copy.memory) for each, copy in held if copy for i in each.argument.positions
        }
        steps = {position: step for position, _, step in binding.steps}
        passed, block, sizes = [], [], []
        for position, parameter in enumerate(binding.parameters):
            value, own = binding.values.get(position), (place, position)
            if position in arrays:
                (access, memory), space = arrays[position], parameter.space
                name = self._argument((access.store, space), f"{space} char *", _always(memory))
                passed.append(f"({space} void *)({name} + {access.argument.offset}UL)")
            elif position in steps:
                table = bytearray()
                for index in range(self._repeat):
                    table += kernel_value(parameter, step_value(steps[position], index))
                pointer = f"global const {parameter.type_name} *"
                name = self._argument(own, pointer, _always(self._memory(table)))
                passed.append(f"{name}[lab_step]")
            elif isinstance(value, cl.LocalMemory):
                block.append(f"local void *lab_local{position}")
                sizes.append(f", {value.size}u")
                passed.append(f"lab_local{position}")
            elif value is None:
                passed.append("0")
            else:
                current = partial(binding.values.get, position)
                passed.append(self._argument(own, parameter.type_name, current))
        body = f"^({', '.join(block) or 'void'}) {{ {binding.name}({', '.join(passed)}); }}"
        declared, ndrange = _range(binding.geometry)
        return f"{{ {declared} LAB_ENQUEUE({place}, {ndrange}, {body}{''.join(sizes)}) }}"

    def _argument(self, key: object, type_name: str, value: Callable[[], Any]) -> str:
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

    def _build(self, chain: Chain, children: list[str], phases: Phases) -> cl.Kernel:
        sources = list(dict.fromkeys(job.kernel.assembled for job in chain.jobs))
        has_images = any(isinstance(arg, Image) for job in chain.jobs for arg in job.args)
        if has_images or any(source.binary or source.libraries for source in sources):
            raise LabError(
                "how='device' takes no images, and needs each kernel's source in one text. Use "
                "how='ahead'."
            )
        pieces = []
        for source in sources:  # one's macros must not reach the next
            pieces += [source.text, *(f"#undef {name}" for name in macro_names(source.text))]
        parent = Template(internal_source("launcher")).substitute(
            arguments="".join(
                f", {each.type_name} {each.name}" for each in self._arguments.values()
            ),
            children="\n".join(children),
        )
        text = "\n".join([*pieces, '#line 1 "<launcher>"', parent])
        options = tuple(option for source in sources for option in source.options)
        files = tuple(file for source in sources for file in source.files)
        future = start_build(self._worker.context, Recipe(Source(text, options, files)))
        try:
            with phases.timing("build", "launcher"):
                program = first_done([future]).result()
        except BuildError as error:
            error.args = (f"how='device' builds all of a chain's sources as one. {error}",)
            raise
        return cl.Kernel(program.handle, "lab_launcher")


_launchers = WeakKeyDictionary[Placement, dict[Hashable, Launcher]]()


def _always(value: Any) -> Callable[[], Any]:
    return lambda: value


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
