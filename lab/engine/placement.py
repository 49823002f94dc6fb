"""Some tasks set up on some devices: each array's memory and transfer mode, and the kernels."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from math import inf
from typing import Any, NamedTuple

import pyopencl as cl

from lab.devices import quirks
from lab.devices.pool import Worker
from lab.devices.recorder import Recorder
from lab.engine.cache import CommandCache
from lab.engine.commands import Lane, Place
from lab.engine.task import Task
from lab.engine.windows import Windows
from lab.jobs.values import kernel_value, step_setter
from lab.memory import transfer
from lab.memory.store import BufferView, DeviceCopy, Extent, Store, name_stores
from lab.records.plan import Plan

_PINNED_AT_ONCE = 2**20  # putting off so small a pin costs more: the next run must be planned anew


class BoundKernel(NamedTuple):
    """A task's kernel on one worker, with that worker's copies of the arrays as arguments."""

    kernel: cl.Kernel
    copies: list[DeviceCopy | None]  # for each access; None if its array streams
    setters: list[Callable[[int], None]]  # of the arguments that change with the repetition
    values: list[Extent]  # host memory that those read, and that other tasks write


class Placement:
    """Tasks set up on workers. It serves run after run for as long as `is_final` holds.

    workers: by their index among the run's devices.
    merges: the chunks of one task may run in several memories.
    """

    def __init__(
        self,
        tasks: Sequence[Task],
        workers: Mapping[int, Worker],
        plan: Plan,
        streamed: set[Store],
        merges: bool,
    ) -> None:
        self.tasks, self.workers, self.streamed = tasks, workers, streamed
        self._wanted, self.pin_until = plan.transfer, inf
        accesses = [access for task in tasks for access in task.accesses]
        name_stores((access.store, access.argument.name) for access in accesses)
        self._may_share = {a.store: plan.how != "roundtrip" for a in accesses}
        for task in tasks:
            for access in task.accesses:
                store, argument = access.store, access.argument
                is_aligned = (store.address + argument.offset) % access.alignment == 0
                waits_for_merge = access.is_merged or access in task.held_back
                is_alone = not (store.is_resident or (merges and waits_for_merge))
                self._may_share[store] &= is_aligned and is_alone
        self.stores = list(self._may_share)
        self.residents = [store for store in self.stores if store.is_resident]
        self.proxied = [
            store for store in self.stores if store.is_proxied and not store.is_resident
        ]
        self.written = {
            access.store for access in accesses if access.usage.writes or access.argument.writes
        }
        self.merged = {access.store for access in accesses if merges and access.is_merged}
        self.sliced = {access.store for access in accesses if access.is_sliced}
        held = sum(store.size for store in self.stores if store not in streamed)
        owners = {worker.owner for worker in workers.values()} if streamed else ()
        self.windows = {owner: Windows(owner, tasks, streamed, held) for owner in owners}
        # For a device's memory, the first of the run's devices that uses it.
        self.index_of = {worker.owner: index for index, worker in reversed([*workers.items()])}
        self.routes: dict[int, dict[str, str]] = {}
        self.notes: list[str] = []
        self.unsettled: set[int] = set()  # devices whose modes the next run would improve
        self.cache = CommandCache(self.stores)
        self.launchers: dict[object, Any] = {}
        self._copies: dict[tuple[Store, Worker], DeviceCopy] = {}
        self._kernels: dict[tuple[Task, int], BoundKernel] = {}
        self._changeable = [task.binding for task in tasks if task.binding.deciding]
        self._lanes: dict[object, Lane] = {}

    @property
    def is_final(self) -> bool:
        return not self.unsettled

    @property
    def is_outdated(self) -> bool:
        return any(binding.is_outdated for binding in self._changeable)

    def misalignments(self, labels: Sequence[str]) -> Iterator[str]:
        """A note for each device that must copy arrays only because of where they lie."""
        shareable = [store for store, may in self._may_share.items() if may]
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

    def lane(self, index: int, role: str, place: Place) -> Lane:
        worker = self.workers[index]
        queue = getattr(worker, role)  # replicas share one for uploads
        key = queue, place
        return self._lanes.get(key) or self._lanes.setdefault(key, Lane(place, worker, role, queue))

    def window_mode(self, store: Store, worker: Worker) -> str:
        if self._wanted in ("copy", "staged"):
            return self._wanted
        if not worker.in_host_memory:
            return "staged"  # pinning would lock the whole array
        # A window may start at any byte.
        return "zero-copy" if self._may_share[store] and worker.alignment == 1 else "copy"

    def bound(self, task: Task, index: int, recorder: Recorder) -> BoundKernel:
        """Made, with the memory that it needs, on first use."""
        if (task, index) not in self._kernels:
            kernel = task.binding.kernels[self.workers[index]]
            self.routes.setdefault(index, {})
            copies = [self._copy(access.store, index, recorder) for access in task.accesses]
            for access, copy in zip(task.accesses, copies, strict=True):
                for position in access.argument.positions if copy else ():
                    kernel.set_arg(position, copy and copy.memory)
            setters, values = [step_setter(kernel, *step) for step in task.binding.steps], []
            for position, arg in task.binding.changing.items():
                if isinstance(arg, BufferView) and arg.store in self.written:
                    setters.append(_value_setter(task, kernel, position, arg))
                    values.append(Extent(arg.store, None, *arg.span))
            self._kernels[task, index] = BoundKernel(kernel, copies, setters, values)
        return self._kernels[task, index]

    def _copy(self, store: Store, index: int, recorder: Recorder) -> DeviceCopy | None:
        owner = self.workers[index].owner
        copy = self._copies.get((store, owner))
        if copy is None and store not in self.streamed:
            mode = transfer.choose_mode(self._wanted, owner, store, self._may_share[store])
            pins_at_once = self._wanted == "pinned" or store.size <= _PINNED_AT_ONCE
            until = inf if pins_at_once else self.pin_until
            copy = self._copies[store, owner] = store.copy_on(owner, mode, recorder, until)
        if copy and not transfer.is_final(self._wanted, store, copy):
            self.unsettled.add(index)
        mode = self.routes[index][store.name] = (
            copy.mode if copy else self.window_mode(store, owner)
        )
        if mode == "staged":
            owner.staging(recorder.phases)
        return copy


def _value_setter(
    task: Task, kernel: cl.Kernel, position: int, view: BufferView
) -> Callable[[int], None]:
    parameter = task.binding.parameters[position]
    return lambda _: quirks.set_argument(kernel, position, kernel_value(parameter, view.array))
