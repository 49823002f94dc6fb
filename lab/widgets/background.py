"""Work off the kernel's main thread, so that the controls and Stop stay alive."""

import threading
from collections import deque
from collections.abc import Callable

from lab.devices.guard import Activity, stopped_by
from lab.devices.threads import slices
from lab.records.errors import Stopped

Task = Callable[[], None]


class Background:
    """Does tasks one at a time, in order. `when_done` follows the last of them.

    JupyterLab shows nothing of an error in a thread, so `when_failed` gets any.
    """

    def __init__(self, when_done: Task, when_failed: Callable[[Exception], None]) -> None:
        self._when_done, self._when_failed, self._waiting = when_done, when_failed, deque[Task]()
        self._lock, self._stop, self._idle = threading.Lock(), threading.Event(), threading.Event()
        self._idle.set()

    @property
    def has_more(self) -> bool:
        return bool(self._waiting)

    def submit(self, task: Task = lambda: None) -> None:
        with self._lock:
            self._waiting.append(task)
            if self._idle.is_set():
                self._idle.clear()
                threading.Thread(target=self._serve, name="splitlab dashboard", daemon=True).start()

    def replace(self, task: Task) -> None:
        """Stop the task in hand, and do this one in place of those that are waiting."""
        with self._lock:
            self._waiting.clear()
            self._stop.set()
        self.submit(task)

    def wait(self, timeout: float | None) -> bool:
        return any(map(self._idle.wait, slices(timeout)))

    def _serve(self) -> None:
        task = None
        while True:
            with self._lock:
                if task is self._when_done and not self._waiting:
                    return self._idle.set()
                task = self._waiting.popleft() if self._waiting else self._when_done
                stop = self._stop = threading.Event()
            try:
                with stopped_by(stop), Activity():
                    task()
            except Stopped:
                pass
            except Exception as error:
                self._when_failed(error)
