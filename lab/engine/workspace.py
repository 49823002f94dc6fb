"""What is kept between runs, by what it depends on and not by the `Job` object.

A *workspace* depends on the kernels and on where their arrays lie, and has the devices' memory. A
*setup* in it depends on the plan, the range and the scalars that decide an address, and has the
commands and what `auto` has learned. So a job that differs from an earlier one in any other scalar
is as warm as that one.

A workspace lasts as long as a job that uses it, and for a while after, since the next job is often
made when the last has gone. It must not keep the user's arrays alive, so it knows them only by
their addresses, and is used only for a job whose arrays lie there. The exception is memory that a
driver has locked, which must be unlocked before it is freed.
"""

import sys
import threading
from collections.abc import Callable, Hashable
from ctypes import c_void_p
from itertools import combinations, product
from threading import get_ident
from time import monotonic, sleep
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary, ref

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from lab.binding.arguments import LocalMemory, memory_of
from lab.devices.discovery import discover
from lab.devices.guard import take_turn
from lab.devices.quirks import SVM_TYPES
from lab.devices.threads import helper
from lab.engine.request import Request
from lab.engine.setup import Setup, Stores
from lab.jobs.job import Declaration, Job
from lab.jobs.recorded import NO_RESULTS
from lab.jobs.work import Chain, Step, Work, data_in, jobs_of, with_stand_ins, written_in
from lab.memory.buffer import Resident
from lab.memory.elements import Cluster, as_bytes, clusters
from lab.memory.images import Sampler
from lab.memory.store import BufferView, Store, needs_proxy
from lab.records.errors import LabError, SplitError

_MOST_IDLE, _IDLE_SECONDS = 8, 120  # workspaces that outlast their jobs, and for how long
_IDLE_MEMORY = 1 / 8  # of the smallest device's, that those may hold when another is made
_MOST_SETUPS = 16  # for one job or workspace


class _Keeper:
    """The lab's one reference to an array that owns memory, so that others can be counted."""

    def __init__(self, root: NDArray[Any]) -> None:
        self._root, self._bounds = root, byte_bounds(root)

    @property
    def is_abandoned(self) -> bool:
        return sys.getrefcount(self._root) <= 2 or byte_bounds(self._root) != self._bounds


class _Address:
    """What a stand-in for an array is based on, in place of the array."""

    def __init__(self, array: NDArray[Any]) -> None:
        low, high = byte_bounds(array)
        self.__array_interface__ = {
            "data": (low, not array.flags.writeable), "shape": (high - low,), "typestr": "|u1",
        }  # fmt: skip
        self._view = array.shape, array.dtype, array.ctypes.data - low, array.strides
        self.keeper: _Keeper | None = None
        # numpy will not resize an array that has a weak reference, so only a view's base gets one.
        self._base = ref(root) if (root := _root_of(array)) is not array else None

    @property
    def is_gone(self) -> bool:
        """Whether the user is known to have dropped the array."""
        if self.keeper:
            return self.keeper.is_abandoned
        return self._base is not None and self._base() is None

    def stand_in(self) -> NDArray[Any]:
        shape, dtype, offset, strides = self._view
        return np.ndarray(shape, dtype, np.asarray(self), offset, strides)

    def hold(self, array: NDArray[Any]) -> None:
        root = _root_of(array)
        self.keeper = _keepers.get(id(root)) or _keepers.setdefault(id(root), _Keeper(root))


def _root_of(array: NDArray[Any]) -> NDArray[Any]:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


class Workspace:
    """`stand_ins` replace the work's data, by its place in `data_in`."""

    def __init__(self, key: Hashable, work: Work) -> None:
        self.key, self.stores, self.runner = key, Stores(), 0  # the thread that is using it
        self.setups: dict[Hashable, Setup] = {}  # the latest for each plan
        self.users = self._users_seen = 0
        self.last_used, self.holds_arrays = monotonic(), False
        data = data_in(work)
        self.buffers = sorted({e.store for e in data if isinstance(e, Resident)}, key=id)
        self.locks = [threading.RLock(), *(store.lock for store in self.buffers)]
        own = {id(each): _Address(each) for each in data if _can_stand_in(each)}
        self._addresses = {i: own[id(each)] for i, each in enumerate(data) if id(each) in own}
        arrays: dict[int, Any] = {key: address.stand_in() for key, address in own.items()}
        if isinstance(work, Chain):  # memory that its jobs share is one buffer
            written = {id(arrays.get(id(each))) for each in written_in(work)}
            views = {k: v for c in clusters(arrays.values()) for k, v in _views(c, written).items()}
            arrays = {key: views[id(array)] for key, array in arrays.items()}
            self.stores.update({view.store: view.store for view in views.values()})
        self.stand_ins = {i: arrays[id(data[i])] for i in self._addresses}

    @property
    def device_bytes(self) -> int:
        own = (s for s in self.stores.values() if not s.is_resident)
        return sum(
            s.size * (s.is_proxied + sum(c.mode != "zero-copy" for c in s.copies)) for s in own
        )

    @property
    def has_lost_arrays(self) -> bool:
        is_closed = any(store.is_closed for store in self.buffers)
        return is_closed or any(each.is_gone for each in self._addresses.values())

    def after_run(self, work: Work, request: Request, has_failed: bool) -> None:
        """A failed run may have left a kernel at work on the arrays."""
        self.last_used = monotonic()
        if not (has_failed or request.recording.phases or self.users > self._users_seen):
            return  # nothing has changed since the last
        self._users_seen = self.users
        if not self.holds_arrays and (has_failed or self._is_locked()):
            self.holds_arrays, data = True, data_in(work)
            for place, address in self._addresses.items():
                address.hold(data[place])
        # Arrays are held past their job only where job after job has come to use them.
        is_wanted = not self.holds_arrays or (self.users > 1 and request.plan.transfer == "auto")
        if is_wanted and not has_failed and not jobs_of(work)[0].is_private:
            if not _idle:
                helper(None, "expiry").submit(_expire)
            _idle[self.key] = self
        else:
            _idle.pop(self.key, None)

    def _is_locked(self) -> bool:
        return any(
            copy.pins or (copy.mode == "zero-copy" and copy.worker.device.kind != "cpu")
            for store in self.stores.values()
            for copy in store.copies
        )


class Tenancy:
    """A job's, a chain's or a list's use of a workspace. It must not refer to the job or chain.

    work: the same work on the workspace's stand-ins.
    """

    def __init__(self, work: Work) -> None:
        data, jobs = data_in(work), jobs_of(work)
        arrays = {id(each): each for each in data if isinstance(each, np.ndarray)}
        # The field that numpy's PyArray_DATA reads. Asking an array for it takes 4 µs.
        self._watched = [
            (each, c_void_p.from_address(id(each) + object.__basicsize__))
            for each in arrays.values()
        ]
        self._first_places = self._places()
        until = work.until if isinstance(work, Chain) else None
        key = (
            type(work), jobs[0].is_private and id(jobs[0]), until and _key_of(until.x),
            *((job.kernel.assembled, job.kernel.name, *map(_key_of, job.args)) for job in jobs),
        )  # fmt: skip
        found = _workspaces.get(key)
        if not found or found.has_lost_arrays or found.runner == get_ident():  # as a hook finds it
            _drop_idle(for_another=True)
            found = _workspaces[key] = Workspace(key, work)
        found.users += 1
        if isinstance(work, Chain):
            _refuse_written_structs(work)
        self.workspace, self._setups = found, dict[Hashable, Setup]()
        self.work = with_stand_ins(work, {id(data[i]): own for i, own in found.stand_ins.items()})
        self.jobs = jobs_of(self.work)
        for job in self.jobs:
            vars(job).update(reference=None, recorded=job.recorded and NO_RESULTS)

    @property
    def is_current(self) -> bool:
        """An array may have been resized, or reshaped in place."""
        return self._places() == self._first_places and self.workspace.runner != get_ident()

    def _places(self) -> list[object]:
        return [
            (at.value, x.shape, x.strides, x.dtype, x.flags.writeable) for x, at in self._watched
        ]

    def setup(self, request: Request) -> Setup:
        plan, options, shared = request.plan, request.options, self.workspace.setups
        key = (
            request.devices, plan.policy == "auto", plan.transfer, plan.context, plan.how,
            plan.depth, plan.drive, options.pool, options.canaries is None,
        )  # fmt: skip
        if (setup := self._setups.get(key)) and setup.takes(self.jobs):
            return setup
        if not ((setup := shared.get(key)) and setup.takes(self.jobs)):
            setup = Setup(self.jobs, self.workspace.stores)
        for known in (self._setups, shared):
            if len(known) == _MOST_SETUPS and key not in known:
                del known[next(iter(known))]
            known[key] = setup
        return setup


class _Turn:
    """Runs of one job or chain take turns."""

    def __init__(self) -> None:
        self.lock, self.runner = threading.RLock(), 0
        self.tenancy: Tenancy | None = None


_keepers = WeakValueDictionary[int, _Keeper]()
_workspaces = WeakValueDictionary[Hashable, Workspace]()
_idle: dict[Hashable, Workspace] = {}
_turns = WeakKeyDictionary[Job | Chain, _Turn]()


def in_workspace(work: Work, request: Request, run: Callable[[Tenancy, Request], None]) -> None:
    """Call `run`, while other runs of the work, of its workspace and on its Buffers wait."""
    is_list, me, locks, users = not isinstance(work, Job | Chain), get_ident(), [], []
    # Always in one order, or two threads could each hold what the other needs.
    owners = [work] if isinstance(work, Job | Chain) else sorted(set(work), key=id)
    turns = [_turns.get(each) or _turns.setdefault(each, _Turn()) for each in owners]
    workspace, has_failed = None, True
    try:
        for turn in turns:
            if turn.runner == me:
                raise LabError(
                    "This job is already running. A hook or policy may run only other jobs."
                )
            take_turn(turn.lock)
            locks.append(turn.lock)
            turn.runner = me
            users.append(turn)
        tenancy = turns[0].tenancy
        if is_list or not (tenancy and tenancy.is_current and type(tenancy.work) is type(work)):
            tenancy = turns[0].tenancy = Tenancy(work)
        assert tenancy
        for lock in tenancy.workspace.locks:
            take_turn(lock)
            locks.append(lock)
        workspace = tenancy.workspace
        workspace.runner = me
        for store in workspace.buffers:
            store.check_usable()
        run(tenancy, request)
        has_failed = False
    finally:
        for turn in users:
            turn.runner = 0
        if workspace:
            workspace.runner = 0
            workspace.after_run(work, request, has_failed)
        for lock in locks:
            lock.release()


def _key_of(arg: Any) -> object:
    """What a workspace depends on in an argument. For a scalar that is nothing."""
    if isinstance(arg, np.ndarray):
        return id(_root_of(arg)), arg.__array_interface__["data"], arg.shape, arg.strides, arg.dtype
    if isinstance(arg, Declaration):
        return type(arg), _key_of(arg.array), *(v for k, v in vars(arg).items() if k != "array")
    if isinstance(arg, Resident):
        return arg.store, repr(arg.path)
    if isinstance(arg, Step | LocalMemory):
        return type(arg), id(arg.function) if isinstance(arg, Step) else arg.size
    return arg if isinstance(arg, Sampler) else arg is None


def _can_stand_in(data: object) -> bool:
    """Any other array is empty, or is about to be refused."""
    if not isinstance(data, np.ndarray):
        return False
    return bool(data.size) and not data.dtype.hasobject and not isinstance(data.base, SVM_TYPES)


def _drop_idle(for_another: bool) -> None:
    """Let go of the idle workspaces that are stale and, to make room for another, of the oldest."""
    room = _IDLE_MEMORY * min((each.memory for each in discover()), default=0)
    for count, each in enumerate(sorted(_idle.copy().values(), key=lambda w: -w.last_used), 1):
        room -= each.device_bytes if for_another else 0
        is_stale = each.has_lost_arrays or monotonic() - each.last_used > _IDLE_SECONDS
        if is_stale or room < 0 or (for_another and count >= _MOST_IDLE):
            _idle.pop(each.key, None)


def _expire() -> None:
    while _idle:
        sleep(1)
        _drop_idle(for_another=False)


def _refuse_written_structs(chain: Chain) -> None:
    structs = [memory_of(data) for data in data_in(chain) if isinstance(data, np.void)]
    arrays = [data for data in written_in(chain) if isinstance(data, np.ndarray)]
    if any(np.shares_memory(struct, array) for struct, array in product(structs, arrays)):
        raise LabError(
            "A job takes by value a struct x[i] of an array that the chain may write. Pass "
            "x[i : i + 1], which is read again at each step, or x[i].copy(), which is not."
        )


def _views(cluster: Cluster, written: set[int]) -> dict[int, BufferView]:
    writes = any(id(array) in written for array in cluster.arrays)
    if not any(needs_proxy(array, writes) for array in cluster.arrays):
        raw = as_strided(as_bytes(cluster.arrays[0]), (cluster.high - cluster.low,))
        store = Store(raw, "", writes=False)
        return {id(array): BufferView(store, array) for array in cluster.arrays}

    # Each goes through a compact proxy, which nothing else can point into.
    def layout(array: NDArray[Any]) -> object:
        return array.ctypes.data, array.shape, array.strides, array.dtype

    for one, other in combinations(cluster.arrays, 2):
        may_change = not written.isdisjoint([id(one), id(other)])
        if may_change and layout(one) != layout(other) and np.shares_memory(one, other):
            raise SplitError(
                "A strided or read-only view in this chain overlaps another of its arrays, and one "
                "may be written. Use plain slices, or the very same view."
            )
    stores = {layout(array): Store(np.atleast_1d(array), "", writes) for array in cluster.arrays}
    return {id(a): BufferView(stores[layout(a)], stores[layout(a)].host, a) for a in cluster.arrays}
