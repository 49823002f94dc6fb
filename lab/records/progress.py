"""Saying what slow work is doing, on one line that appears after a second and goes at the end."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar, copy_context
from time import monotonic

Listener = Callable[[str], object]

_QUIET_SECONDS, _REDRAW_SECONDS = 1.0, 0.25
_LOGGED_SECONDS = 10.0  # a file keeps every redraw
_listener = ContextVar[Listener | None]("listener", default=None)


def tell(doing: str) -> None:
    """Say what begins now, such as "timing gpu"."""
    if listener := _listener.get():
        listener(doing)


@contextmanager
def told_to(listener: Listener) -> Iterator[None]:
    """Have this thread's progress go to a function, and not to the screen."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


@contextmanager
def within(place: str) -> Iterator[None]:
    """Have what is told inside say where it is, such as "point 2 of 5"."""
    outer = _listener.get() or (lambda _: None)
    outer(place)
    with told_to(lambda doing: outer(f"{place}, {doing}")):
        yield


@contextmanager
def shown(title: str, show: Listener | None = None) -> Iterator[None]:
    """Around slow work, or as its decorator. Work inside other work joins that one's line.

    show: gets the line's words, in place of the screen. It is called seldom enough that it
        disturbs no timing.
    """
    if _listener.get():
        yield
        return
    latest, ended = ["starting"], threading.Event()

    def draw() -> None:
        start = monotonic()
        if ended.wait(_REDRAW_SECONDS if show else _QUIET_SECONDS):
            return
        with nullcontext(show) if show else _line_on_the_screen() as write:
            before, is_seen = "", show or notebook_shell() or sys.stderr.isatty()
            while not ended.is_set():
                seconds = "" if show else f", {monotonic() - start:.0f} s"
                if (words := f"{title}{seconds}: {latest[0]}…") != before:
                    write(before := words)
                ended.wait(_REDRAW_SECONDS if is_seen else _LOGGED_SECONDS)

    # The kernel of a notebook finds the cell that a thread prints to by its context.
    (drawer := threading.Thread(target=copy_context().run, args=(draw,), daemon=True)).start()
    try:
        with told_to(lambda doing: latest.__setitem__(0, doing)):
            yield
    finally:
        ended.set()
        drawer.join()


def say(sentence: str) -> None:
    """Print a line that stays, apart from a program's own output."""
    stream = sys.stdout if notebook_shell() else sys.stderr  # a notebook shows stderr in red
    print(sentence, file=stream, flush=True)


def notebook_shell() -> object:
    """IPython's shell, if this process is the kernel of a notebook."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    return shell if hasattr(shell, "kernel") else None


@contextmanager
def _line_on_the_screen() -> Iterator[Listener]:
    if notebook_shell():  # printed lines would all stay in a notebook that papermill has run
        from IPython.display import DisplayHandle

        (output := DisplayHandle()).display({"text/plain": ""}, raw=True)
        yield lambda words: output.update({"text/plain": words}, raw=True)
        output.update({"text/plain": ""}, raw=True)
    else:
        from tqdm import tqdm

        with tqdm(bar_format="{desc}", leave=False, dynamic_ncols=True) as line:
            yield line.set_description_str
