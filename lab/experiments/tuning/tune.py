"""lab.tune: checking what it is asked, and choosing the kernels."""

from collections.abc import Callable, Mapping, Sequence

from lab.devices import selectors
from lab.devices.discovery import Device
from lab.experiments.tuning.edits import UsersVariant, checked_variants
from lab.experiments.tuning.kernels import kernels_of_work
from lab.experiments.tuning.programs import tune_capture, tune_program
from lab.experiments.tuning.search import Wishes
from lab.experiments.tuning.tuner import Request, tune_kernels, tuning_of
from lab.jobs.job import Job
from lab.jobs.work import Chain, Work
from lab.memory.mismatch import Tolerance
from lab.records import progress
from lab.records.errors import LabError
from lab.records.tuningfolder import Attempt
from lab.records.units import is_number
from lab.results.capture import Capture, Program
from lab.results.tuning import Tuning


def tune(
    what: Work | Capture | Program,
    devices: object = None,
    variants: Mapping[str, UsersVariant] | None = None,
    fast_math: bool = False,
    budget: float = 60,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    on_tries: Callable[[Sequence[Attempt]], object] | None = None,
) -> Tuning:
    """Make variants of kernels, check and time them, and keep the fastest that is right.

    what: a job, a chain, a capture with jobs, or a `lab.Program`, which is run several times.
    devices: the one to tune for. By default a captured kernel's own, and otherwise a GPU if any.
    variants: your own edits, by any names. Each is a `lab.Kernel`, a source or a path, or a
        `lab.Job` if it needs other sizes.
    fast_math: allow changes that cost accuracy, up to a relative error of `rtol`, or else 0.001.
    budget: the seconds for the search. A winner's last check and a program's runs come on top.
    rtol, atol: as for `verify`.
    on_tries: it is given a kernel's tries so far, after each round.
    """
    if not isinstance(what, Job | Chain | list | tuple | Capture | Program):
        raise LabError(
            "lab.tune takes a job, a chain, a capture with jobs or a lab.Program, and not a "
            f"{type(what).__name__}."
        )
    if not is_number(budget) or budget < 0:
        raise LabError(f"budget={budget!r} must be a number of seconds.")
    wishes, device = Wishes(bool(fast_math), Tolerance.checked(rtol, atol)), _one_of(devices)
    request = Request(checked_variants(variants), wishes, budget, on_tries or (lambda _: None))
    if isinstance(what, Program):
        if device:
            raise LabError("A program chooses its own devices. Tune it without devices=.")
        return tune_program(what, request)
    with progress.shown("tune"):
        if isinstance(what, Capture):
            return tune_capture(what, device, request)
        return tuning_of(tune_kernels(kernels_of_work(what, device), request))


def _one_of(devices: object) -> Device | None:
    if devices is None:
        return None
    if len(chosen := selectors.devices(devices).physical) != 1:
        raise LabError(f"A variant is for one device, but devices={devices!r} names {len(chosen)}.")
    return chosen[0]
