"""Timing contestants against each other: interleaved, and with every result checked."""

import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from statistics import median
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import lab
from benchmarks.handwritten import Call, Host, is_array
from lab.experiments.verifying.poison import poison
from lab.memory.mismatch import Tolerance, find_mismatch

_FEWEST_SAMPLES = 3
_BLOCK_BYTES = 16 * 2**20
_threads = ThreadPoolExecutor()


class Track:
    """A job's arrays, what they hold before a run, and what they must hold after it."""

    def __init__(self, job: lab.Job, before: list[NDArray[Any]], after: list[NDArray[Any]]) -> None:
        self.job, self._before, self._after = job, before, after

    @classmethod
    def of(cls, job: lab.Job, device: Any) -> "Track":
        """The right answer is that of one plain pyopencl launch."""
        outputs = _outputs(job)
        before = [arg.array.copy() if arg.reads else None for arg in outputs]
        Host(job, device.handle).textbook()()
        after = [arg.array.copy() for arg in outputs]
        before = [
            poison(end, end.dtype, is_read=False) if start is None else start
            for start, end in zip(before, after, strict=True)
        ]
        return cls(job, before, after)

    def apart(self) -> "Track":
        """The same on arrays of its own, for peers that must not gain or lose by another's pins."""
        args = [replace(a, array=a.array.copy()) if is_array(a) else a for a in self.job.args]
        return Track(replace(self.job, args=args), self._before, self._after)

    def reset(self) -> None:
        self._by_block(np.copyto, self._before)

    def is_right(self) -> bool:
        def differs(got: NDArray[Any], wanted: NDArray[Any]) -> object:
            return not np.array_equal(got, wanted) and find_mismatch(
                got, wanted, got.dtype, Tolerance()
            )

        return not any(self._by_block(differs, self._after))

    def _by_block(
        self, function: Callable[..., object], others: list[NDArray[Any]]
    ) -> list[object]:
        pairs = [
            pair
            for arg, other in zip(_outputs(self.job), others, strict=True)
            for pair in zip(_blocks(arg.array), _blocks(other), strict=True)
        ]
        return list((_threads.map if len(pairs) > 1 else map)(function, *zip(*pairs, strict=True)))


class KnownAnswer:
    """Stands in for a track, where the right answer is known without a plain launch."""

    job = "a chain or a list"

    def __init__(self, array: NDArray[Any], start: object, end: object, atol: float = 0) -> None:
        self._array, self._start, self._end, self._atol = array, start, end, atol

    @classmethod
    def of(cls, chain: lab.Chain, result: NDArray[Any], device: str) -> "KnownAnswer":
        """The right answer is that of the chain's jobs run one by one."""
        start = result.copy()
        lab.run(lab.Chain(chain.jobs, chain.repeat, chain.until), devices=device, how="wait")
        return cls(result, start, result.copy(), atol=1e-5 * float(np.abs(result).max()))

    def reset(self) -> None:
        self._array[...] = self._start

    def is_right(self) -> bool:
        return bool((self._array == self._end).all()) or np.allclose(
            self._array, self._end, 0, self._atol
        )


class Contestant(NamedTuple):
    call: Call
    track: Track | KnownAnswer | None  # None: it computes nothing, as the link's floor does not
    setting: str = ""


class Timing(NamedTuple):
    seconds: list[float]
    setting: str
    results: list[Any]  # what each call returned

    @property
    def median(self) -> float:
        return median(self.seconds)

    @property
    def typical(self) -> Any:
        """The result of the median call."""
        return self.results[np.argsort(self.seconds)[len(self.seconds) // 2]]


def race(
    contestants: Mapping[str, Contestant], rounds: int, patience: float = 1.5
) -> dict[str, Timing]:
    """Each round is in a new order. One that has used up its `patience` in seconds sits out."""
    timings = {name: Timing([], each.setting, []) for name, each in contestants.items()}
    shuffle = random.Random(0).sample
    for _ in range(rounds):
        for name in shuffle(list(contestants), len(contestants)):
            (call, track, _), timing = contestants[name], timings[name]
            if len(timing.seconds) >= _FEWEST_SAMPLES and sum(timing.seconds) > patience:
                continue
            if track:
                track.reset()
            start = perf_counter()
            result = call()
            timing.seconds.append(perf_counter() - start)
            timing.results.append(result if isinstance(result, lab.Run) else None)
            del result
            if track and not track.is_right():
                raise lab.WrongResult(f"{name} gave a wrong result for {track.job}.")
    return timings


def timed(call: Call, track: Track) -> float:
    """The seconds of one call, whose result is checked."""
    return race({"A run": Contestant(call, track)}, rounds=1)["A run"].seconds[0]


def _trial(call: Call, beat: float = np.inf) -> float:
    """A quick time, for a search. What is far behind the time to `beat` gets no more tries."""
    call()
    times = []
    while len(times) < 5 and not (len(times) >= 2 and min(times) > 1.15 * beat):
        start = perf_counter()
        call()
        times.append(perf_counter() - start)
    return median(times)


def fastest(settings: Iterable[Any], make: Callable[[Any], Call]) -> Any:
    best, beat = None, np.inf
    for setting in settings:
        if (seconds := _trial(make(setting), beat)) < beat:
            best, beat = setting, seconds
    return best


def _outputs(job: lab.Job) -> list[Any]:
    return [arg for arg in job.args if is_array(arg) and arg.writes]


def _blocks(array: NDArray[Any]) -> Iterator[NDArray[Any]]:
    flat, step = array.reshape(-1), _BLOCK_BYTES // array.itemsize
    return (flat[start : start + step] for start in range(0, flat.size, step))
