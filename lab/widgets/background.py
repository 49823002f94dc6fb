"""Work off the kernel's main thread, so that the controls and Stop stay alive."""

import threading
from collections.abc import Callable

from lab.records.errors import Stopped

Task = Callable[[threading.Event], None]  # it gives up soon after the event is set


def _give_up(_stop: threading.Event) -> None:
    raise Stopped("Stopped.")


class Latest:
    """Does one task at a time. A new one stops that, and replaces any that was waiting."""

    def __init__(self, on_end: Callable[[Exception | None], None]) -> None:
        self._on_end = on_end
        self._lock, self._stop, self._idle = threading.Lock(), threading.Event(), threading.Event()
        self._next: Task | None = None
        self._idle.set()

    def submit(self, task: Task) -> None:
        with self._lock:
            self._next = task
            self._stop.set()
            if self._idle.is_set():
                self._idle.clear()
                threading.Thread(target=self._serve, name="splitlab dashboard", daemon=True).start()

    def stop(self) -> None:
        with self._lock:
            self._next = self._next and _give_up
            self._stop.set()

    def wait(self, timeout: float | None) -> bool:
        return self._idle.wait(timeout)

    def _serve(self) -> None:
        failure: Exception | None = None
        while True:
            with self._lock:
                task, self._next = self._next, None
                if task is None:
                    self._on_end(failure)
                    self._idle.set()
                    return
                stop = self._stop = threading.Event()
            try:
                task(stop)
                failure = None
            except Exception as error:
                failure = error
