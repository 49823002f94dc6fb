"""Some tasks set up on some devices: each array's memory and transfer mode, and the kernels."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from math import inf
from typing import NamedTuple

import pyopencl as cl

from lab.binding.arguments import kernel_value, step_setter
from lab.devices import quirks
from lab.devices.events import Phases
from lab.devices.pool import Worker
from lab.engine.commands import Channel, Place
from lab.engine.ledger import Ledger
from lab.engine.task import Task
from lab.engine.windows import Windows
from lab.memory import transfer
from lab.memory.images import new_image
from lab.memory.store import BufferView, DeviceCopy, Extent, Store, name_stores
from lab.records.launches import ImageLayout
from lab.records.plan import Plan
from lab.scheduling.scheduler import Range

# Pinning costs more than a staged copy, so it is spread over some runs. Beside another device,
# which works meanwhile, it goes twice as fast.
_PINNING_RUNS, _LEAST_PINNED = 4, 2**24


class BoundImage(NamedTuple):
    """An image that stands in for some of a device's copy of an array during a launch."""

    image: cl.Image
    layout: ImageLayout
    extent: Extent
    is_written: bool


class BoundKernel(NamedTuple):
    """A task's kernel on one worker, with that worker's copies of the arrays as arguments."""

    kernel: cl.Kernel
    copies: list[DeviceCopy | None]  # for each access; None if its array streams
    setters: list[Callable[[int], None]]  # of the arguments that change with the repetition
    values: list[Extent]  # host memory that those read, and that other tasks write
    images: list[BoundImage]


class Placement:
    """Tasks set up on workers, for run after run.

    kind: "job", "chain" or "list".
    workers: by their index among the run's devices.
    unsettled: the devices whose transfer modes the next run will improve.
    """

    def __init__(
        self,
        kind: str,
        tasks: Sequence[Task],
        workers: Mapping[int, Worker],
        plan: Plan,
        streamed: set[Store],
    ) -> None:
        self.kind, self.tasks, self.workers, self.streamed = kind, tasks, workers, streamed
        self._wanted, self._allowance = plan.transfer, 0.0
        # A device's memory goes by the first of the run's devices that uses it.
        self.index_of = {worker.owner: index for index, worker in reversed([*workers.items()])}
        merges = kind != "list" and len(self.index_of) > 1
        accesses = [access for task in tasks for access in task.accesses]
        name_stores((access.store, access.argument.name) for access in accesses)
        self._overrun = {access.store for access in accesses if access.usage.overruns}
        self.may_share = {a.store: plan.how != "roundtrip" for a in accesses}
        for task in tasks:
            for access in task.accesses:
                store, argument = access.store, access.argument
                is_aligned = (store.address + argument.offset) % access.alignment == 0
                waits_for_merge = task.can_be_cut and (access.is_merged or access in task.held_back)
                must_copy = (
                    store.is_resident or store in self._overrun or (merges and waits_for_merge)
                )
                self.may_share[store] &= is_aligned and not must_copy
        self.stores = list(self.may_share)
        self.residents = [store for store in self.stores if store.is_resident]
        self.proxied = [
            store for store in self.stores if store.is_proxied and not store.is_resident
        ]
        self.written = {
            access.store for access in accesses if access.usage.writes or access.argument.writes
        }
        split = [access for task in tasks for access in task.accesses if task.can_be_cut]
        self.merged = {access.store for access in split if merges and access.is_merged}
        self.sliced = {access.store for access in accesses if access.is_sliced}
        held = sum(store.size for store in self.stores if store not in streamed)
        owners = self.index_of if streamed else ()
        self.windows = {owner: Windows(owner, tasks, streamed, held) for owner in owners}
        self.routes: dict[int, dict[str, str]] = {}
        self.notes: list[str] = []
        self.kept_whole: list[str] = []  # a sentence for each job that could not be split
        self.unsettled: set[int] = set()
        self.ledger = Ledger(self.stores)
        self._copies: dict[tuple[Store, Worker], DeviceCopy] = {}
        self._modes: list[str] = []  # of those, as the ledger's commands have them
        self._calls: tuple[object, ...] = ()
        self._kernels: dict[tuple[Task, int], BoundKernel] = {}
        self._channels: dict[object, Channel] = {}
        self._images: dict[object, cl.Image] = {}

    @cached_property
    def ranges(self) -> list[Range]:
        """What is cut in each step."""
        if self.kind == "list":
            return [Range(len(self.tasks), 1, self.kind)]
        return [Range(task.total, task.unit, self.kind) for task in self.tasks]

    @cached_property
    def fills(self) -> list[dict[int, int]]:
        """For each task, the items that fill each device."""
        return [
            {i: max(t.binding.geometry.fill(w.device), t.unit) for i, w in self.workers.items()}
            for t in self.tasks
        ]

    def prepare(self, phases: Phases, pins_at_once: bool) -> None:
        """Before each run, give every array its memory and the best transfer mode so far."""
        modes = [copy.mode for copy in self._copies.values()]
        # Another plan may have changed the modes, and a capture the functions that commands call.
        calls, self._calls = self._calls, (cl.enqueue_copy, cl.enqueue_nd_range_kernel)
        if self._kernels and not self.unsettled and (modes, calls) == (self._modes, self._calls):
            return
        size = sum(store.size for store in self.stores) * min(len(self.index_of), 2)
        is_spread = self._wanted != "pinned" and not pins_at_once
        self._allowance = max(size / _PINNING_RUNS, _LEAST_PINNED) if is_spread else inf
        used = [*self._kernels]
        if self.kind != "list":  # which device a list's job goes to is not known yet
            used = [(task, index) for task in self.tasks for index in self.workers]
        self.routes, self.unsettled, self.ledger = {}, set(), Ledger(self.stores)
        self._copies, self._modes, self._kernels = {}, [], {}
        for task, index in used:
            self.bound(task, index, phases)

    def misalignments(self, labels: Sequence[str]) -> Iterator[str]:
        """A note for each device that must copy arrays only because of where they lie."""
        shareable = [store for store, may in self.may_share.items() if may]
        for index, worker in self.workers.items() if self._wanted in ("auto", "zero-copy") else ():
            names = [s.name for s in shareable if not worker.can_use_in_place(s.address, s.size)]
            if names and worker.in_host_memory:
                yield (
                    f"{labels[index]} copies {', '.join(names)}: to be used in place, an array "
                    f"must start at a multiple of {worker.alignment} bytes, and its size must be "
                    "a multiple of 64"
                )

    def depth(self, index: int) -> int:
        """A chunk for each stage, and one more to hide the time that the host takes to react."""
        return 4 if set(self.routes[index].values()) - {"zero-copy"} else 2

    def channel(self, index: int, role: str, place: Place) -> Channel:
        worker = self.workers[index]
        queue = getattr(worker, role)  # replicas share one for uploads
        key = queue, place
        return self._channels.get(key) or self._channels.setdefault(
            key, Channel(place, worker, role, queue)
        )

    def window_mode(self, store: Store, worker: Worker) -> str:
        if self._wanted in ("copy", "staged"):
            return self._wanted
        if not worker.in_host_memory:
            return "staged"  # pinning would lock the whole array
        # A window may start at any byte.
        return "zero-copy" if self.may_share[store] and worker.alignment == 1 else "copy"

    def bound(self, task: Task, index: int, phases: Phases) -> BoundKernel:
        """Made, with the memory that it needs, on first use."""
        if (task, index) not in self._kernels:
            kernel = task.binding.kernels[self.workers[index]]
            self.routes.setdefault(index, {})
            copies = [self._copy(access.store, index, phases) for access in task.accesses]
            images = []
            for access, copy in zip(task.accesses, copies, strict=True):
                for position in access.argument.positions if copy else ():
                    memory = copy and copy.memory
                    if layout := task.binding.images.get(position):
                        extent = Extent(access.store, copy, access.whole.hull)
                        memory = self._image(self.workers[index], layout, extent)
                        is_written = task.binding.parameters[position].may_be_written
                        images.append(BoundImage(memory, layout, extent, is_written))
                    kernel.set_arg(position, memory)
            setters, values = [step_setter(kernel, *step) for step in task.binding.steps], []
            for position, arg in task.binding.views.items():
                if arg.store in self.written:
                    setters.append(_value_setter(task, kernel, position, arg))
                    values.append(Extent(arg.store, None, arg.box))
            self._kernels[task, index] = BoundKernel(kernel, copies, setters, values, images)
        return self._kernels[task, index]

    def _image(self, worker: Worker, layout: ImageLayout, extent: Extent) -> cl.Image:
        if (key := (worker, layout, extent.store, extent.box)) not in self._images:
            self._images[key] = new_image(worker.context.handle, layout, extent.box.size)
        return self._images[key]

    def _copy(self, store: Store, index: int, phases: Phases) -> DeviceCopy | None:
        owner = self.workers[index].owner
        copy = self._copies.get((store, owner))
        if copy is None and store not in self.streamed:
            mode = transfer.choose_mode(self._wanted, owner, store, self.may_share[store])
            copy = store.copy_on(owner, mode, phases, has_margin=store in self._overrun)
            if mode == "pinned":
                self._allowance = store.pin(copy, phases, self._allowance)
            self._copies[store, owner] = copy
            self._modes.append(copy.mode)
        if copy and not transfer.is_final(self._wanted, store, copy):
            self.unsettled.add(index)
        mode = self.routes[index][store.name] = (
            copy.mode if copy else self.window_mode(store, owner)
        )
        if mode == "staged":
            owner.staging(phases)
        return copy


def _value_setter(
    task: Task, kernel: cl.Kernel, position: int, view: BufferView
) -> Callable[[int], None]:
    parameter = task.binding.parameters[position]
    return lambda _: quirks.set_argument(kernel, position, kernel_value(parameter, view.array))
