"""What a job or a chain keeps for its next run."""

import threading
from typing import Any
from weakref import WeakKeyDictionary

from lab.devices.pool import Worker
from lab.devices.recorder import Recorder
from lab.engine.auto.tuner import Tuner
from lab.engine.replay import Replay
from lab.jobs.binding import Binding, bind
from lab.jobs.job import Job
from lab.jobs.work import Chain
from lab.memory.store import Store, name_stores
from lab.records.errors import LabError


class Kept:
    """It goes when its owner does, so must not refer to it."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._is_running = False
        self._bindings: dict[tuple[object, ...], Binding] = {}
        self.has_run = False
        self.replay: Replay | None = None
        self.stores: list[Store] = []
        self.tuners: dict[object, Tuner] = {}
        self.last: dict[object, Any] = {}  # only the last set-up: they share kernels and stores
        self.placed: Chain | None = None  # a chain, with its arrays in their stores

    def __enter__(self) -> "Kept":
        self._lock.acquire()
        if self._is_running:
            self._lock.release()
            raise LabError("This job is already running. A hook or policy may run only other jobs.")
        self._is_running = True
        return self

    def __exit__(self, *_: object) -> None:
        self._is_running = False
        self._lock.release()

    def binding(self, job: Job, workers: dict[int, Worker], recorder: Recorder) -> Binding:
        key = tuple(workers.values())
        with self._lock:
            if key not in self._bindings:
                self._bindings[key] = bind(job, workers, recorder)
            arguments = self._bindings[key].arguments
            self.stores = self.stores or [
                u.store or Store(u.array, u.name, u.writes) for u in arguments
            ]
            name_stores(zip(self.stores, (argument.name for argument in arguments), strict=True))
            return self._bindings[key]


_kept: WeakKeyDictionary[Job | Chain, Kept] = WeakKeyDictionary()


def kept_for(owner: Job | Chain) -> Kept:
    return _kept.get(owner) or _kept.setdefault(owner, Kept())
