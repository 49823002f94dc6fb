"""What can be run: a job, a chain of dependent jobs, or a list of independent ones."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, TypeGuard

import numpy as np
from numpy.typing import NDArray

from lab.jobs.job import Declaration, Job, data_of
from lab.jobs.recorded import Piece, Recorded
from lab.memory.blocks import are_equal
from lab.memory.buffer import Resident, follow
from lab.memory.elements import as_bytes
from lab.memory.store import BufferView
from lab.records.errors import LabError
from lab.records.units import counted, whole_number


@dataclass(frozen=True)
class Step:
    """An argument that is `function(i)` in a chain's repetition number i."""

    function: Callable[[int], Any]

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise LabError("lab.Step takes a function of the repetition's index.")

    def __repr__(self) -> str:
        return "STEP" if self.function is int else "Step(…)"


STEP = Step(int)


@dataclass(frozen=True, eq=False, repr=False)
class Until:
    """A test that ends a chain: after each `every` repetitions, the chain ends if `done(x)`.

    `x` is an array or a `lab.Buffer` that the chain writes. It alone comes to the host for the
    test, and `done` gets it as a read-only numpy array.
    """

    x: Any
    done: Callable[[NDArray[Any]], object]
    every: int = 1

    def __post_init__(self) -> None:
        if not isinstance(self.x, np.ndarray | Resident | BufferView):
            given = type(self.x).__name__
            raise LabError(f"lab.Until tests a numpy array or a Buffer, not a {given}.")
        if not callable(self.done):
            raise LabError(
                "lab.Until takes a function of the array, which is true when it is done."
            )
        vars(self).update(every=whole_number(self.every, "every", least=1))

    @property
    def view(self) -> BufferView:
        """The tested array's view. It exists once the chain's arrays have their stores."""
        view: BufferView = self.x.view if isinstance(self.x, Resident) else self.x
        return view

    def __repr__(self) -> str:
        return f"Until(…, every={self.every})"


@dataclass(frozen=True, eq=False, init=False, repr=False)
class Chain:
    """Dependent jobs, run in order `repeat` times, or fewer if `until` ends it.

    An array that they share is one buffer.
    """

    jobs: tuple[Job, ...]
    repeat: int
    until: Until | None
    recorded: ClassVar[Recorded | None] = None  # a capture gives its chains one

    def __init__(self, jobs: Iterable[Job], repeat: int = 1, until: Until | None = None) -> None:
        jobs = _checked([jobs] if isinstance(jobs, Job) else jobs, "A chain")
        if not isinstance(until, Until | None):
            raise LabError("until= takes a lab.Until: until=lab.Until(residual, is_small).")
        vars(self).update(jobs=jobs, repeat=whole_number(repeat, "repeat", least=1), until=until)

    @property
    def name(self) -> str:
        return f"{'up to ' if self.until else ''}{self.name_after(self.repeat)}"

    def name_after(self, repetitions: int) -> str:
        names = dict.fromkeys(job.kernel.title for job in self.jobs)
        return f"{counted(len(self.jobs) * repetitions, 'step')} of {', '.join(names)}"

    def __repr__(self) -> str:
        return f"<Chain of {self.name}>"


Work = Job | Chain | Sequence[Job]


def jobs_of(work: Work) -> tuple[Job, ...]:
    if isinstance(work, Job):
        return (work,)
    if isinstance(work, Chain):
        return work.jobs
    if not isinstance(work, list | tuple):
        raise LabError(f"Expected a lab.Job, a lab.Chain or a list, not a {type(work).__name__}.")
    return _checked(work, "A list")


def data_in(work: Work) -> list[Any]:
    """Each argument of each job, without its declaration, and the array that `until` tests."""
    tested = [work.until.x] if isinstance(work, Chain) and work.until else []
    return [data_of(arg) for job in jobs_of(work) for arg in job.args] + tested


def written_in(work: Work) -> list[Any]:
    """The data that is not declared to be only read."""
    args = [arg for job in jobs_of(work) for arg in job.args]
    return [data_of(arg) for arg in args if not isinstance(arg, Declaration) or arg.writes]


def with_stand_ins(work: Work, stand_ins: Mapping[int, Any]) -> Any:
    """New work of the same kind on other data, which is by the `id` of what it replaces."""

    def swapped(arg: Any) -> Any:
        data = stand_ins.get(id(data_of(arg)), data_of(arg))
        return _with(arg, array=data) if isinstance(arg, Declaration) else data

    jobs = [
        _with(job, args=tuple(map(swapped, job.args)), is_private=False) for job in jobs_of(work)
    ]
    until = work.until if isinstance(work, Chain) else None
    return with_jobs(work, jobs, until and replace(until, x=swapped(until.x)))


def _with(original: Any, **changes: object) -> Any:
    """`dataclasses.replace`, without checking the other fields again."""
    vars(copy := object.__new__(type(original))).update(vars(original), **changes)
    return copy


def with_jobs(work: Work, jobs: list[Job], until: Until | None = None) -> Any:
    """Work of the same kind, made of other jobs. A chain keeps its own test unless given one."""
    if isinstance(work, Chain):
        return _with(Chain(jobs, work.repeat, until or work.until), recorded=work.recorded)
    return jobs[0] if isinstance(work, Job) else jobs


def is_plain_job(work: Work) -> TypeGuard[Job]:
    """Whether it is one job, with no `lab.Buffer`."""
    return isinstance(work, Job) and not any(isinstance(data_of(a), Resident) for a in work.args)


def afresh(work: Work, stand_ins: Mapping[int, Any] = {}) -> Any:
    """The same work on the same arrays. Its runs share no set-up with those of any other work."""
    fresh = with_stand_ins(work, stand_ins)
    vars(jobs_of(fresh)[0]).update(is_private=True)
    return fresh


def signature_of(work: Work) -> object:
    """All that its answer depends on, but for its kernels and what its arrays hold."""

    def brief(data: Any) -> object:
        if isinstance(data, np.ndarray | Resident):
            return data.shape, getattr(data, "dtype", None)
        return data.size if type(data).__name__ == "LocalMemory" else repr(data)

    jobs = jobs_of(work)
    return (
        (work.repeat, work.until) if isinstance(work, Chain) else None,
        [(job.global_size, job.local_size) for job in jobs],
        [(getattr(arg, "format", None), brief(data_of(arg))) for job in jobs for arg in job.args],
    )


def array_at(work: Work, piece: Piece) -> NDArray[Any]:
    """The whole of the array that a piece lies in, as it now is."""
    data = data_of(jobs_of(work)[piece.job].args[piece.position])
    return follow(data.path, data.snapshot()) if isinstance(data, Resident) else data  # type: ignore[no-any-return]


def record_of(work: Work) -> Recorded | None:
    """What the program gave, if this is a capture's work and its inputs are unchanged."""
    recorded: Recorded | None = getattr(work, "recorded", None)
    if not (recorded and recorded.outputs) or recorded.signature != signature_of(work):
        return None
    for piece in recorded.inputs:
        raw = as_bytes(np.ascontiguousarray(array_at(work, piece)))
        if not are_equal(raw[piece.start : piece.start + piece.data.size], piece.data):
            return None
    return recorded


def at_step(job: Job, index: int) -> Any:
    steps = {id(arg): step_value(arg, index) for arg in job.args if isinstance(arg, Step)}
    return with_stand_ins(job, steps)


def step_value(step: Step, index: int) -> Any:
    try:
        return step.function(index)
    except Exception as error:
        raise LabError(f"A lab.Step raised {type(error).__name__} at {index}: {error}") from error


def _checked(jobs: object, what: str) -> tuple[Job, ...]:
    listed = tuple(jobs) if isinstance(jobs, Iterable) else ()
    if not listed or not all(isinstance(job, Job) for job in listed):
        raise LabError(f"{what} takes one or more lab.Job, and nothing else.")
    return listed
