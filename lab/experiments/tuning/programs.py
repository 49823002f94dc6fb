"""Tuning a capture, and the whole loop for a program: capture, tune, check and time."""

import os
import signal
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from statistics import median
from time import perf_counter

from lab.analysis.headlines import run_headline
from lab.analysis.verdict import Speedup, Timing
from lab.capture.journal import SNAPSHOT_LIMIT, Journal, ReadBack
from lab.capture.layer.applying import Applier
from lab.capture.layer.applying import Outcome as Replacement
from lab.devices.discovery import Device
from lab.experiments.children import running
from lab.experiments.measuring import Budget, Candidate, measure
from lab.experiments.tuning.edits import is_variant_of
from lab.experiments.tuning.kernels import kernels_of_capture
from lab.experiments.tuning.readback import compare_reads
from lab.experiments.tuning.tuner import Outcome, Request, tune_kernels, tuning_of
from lab.records import progress
from lab.records.errors import LabError
from lab.records.names import unnumbered
from lab.records.tuningfolder import TunedKernel
from lab.records.units import format_seconds
from lab.records.variants import Variant
from lab.results.capture import Capture, Program
from lab.results.timeline import Timeline
from lab.results.tuning import Tuning

_HOT, _LEAST_SHARE, _MOST_KERNELS = 0.9, 0.02, 8  # of the kernels' time
_LEAST_OF_A_RUN = 0.05  # below which even kernels that took no time would be within the margin
_TIMING = Budget(12, fewest=3, most=13)
_MOST_RUNS = 4 + 2 * _TIMING.most
_READ_BYTES = 2**29


def _seconds_by_kernel(timeline: Timeline) -> dict[str, float]:
    table = timeline.kernels.dropna(subset="total")
    return dict(zip(table["name"], table.total, strict=True))


def _hot(seconds: dict[str, float], request: Request) -> dict[str, float]:
    """The largest, until they make up nine tenths, and any that the user has a variant of."""
    total, hot = sum(seconds.values()), dict[str, float]()
    for name, own in seconds.items():
        is_needed = sum(hot.values()) < _HOT * total and len(hot) < _MOST_KERNELS
        is_edited = any(is_variant_of(each, unnumbered(name)) for each in request.variants.values())
        if is_edited or (is_needed and (own >= _LEAST_SHARE * total or not hot)):
            hot[name] = own
    return hot


def tune_capture(capture: Capture, device: Device | None, request: Request) -> Tuning:
    if capture.launches.empty:
        raise LabError(
            f"The capture has no launch, so there is nothing to tune.{capture.failure_note}"
        )
    seconds = _seconds_by_kernel(capture.timeline)
    # Without timestamps, a kernel's launches stand for its time.
    hot = _hot(seconds or dict(capture.launches["name"].value_counts()), request)
    kernels = kernels_of_capture(capture, hot, device)
    if device or not seconds:  # the capture's times are not those of this device
        return tuning_of(tune_kernels([each._replace(seconds=None) for each in kernels], request))
    return tuning_of([*tune_kernels(kernels, request), *_the_others(capture.timeline, hot)])


def _the_others(timeline: Timeline, hot: dict[str, float]) -> Iterator[Outcome]:
    table = timeline.kernels.dropna(subset="total")
    for name, calls, total in table[["name", "calls", "total"]].itertuples(index=False):
        if name not in hot:
            timing = Timing.of([float(total)])
            yield Outcome(TunedKernel(name, int(calls), 0, timing, timing))


class _Runs:
    """The runs of one program. Only the first shows its output, and all must end as it did."""

    def __init__(self, program: Program) -> None:
        self._program, self._count, self._status, self._input_starts = program, 0, 0, -1
        with suppress(OSError):
            self._input_starts = os.lseek(0, 0, os.SEEK_CUR)

    def run(
        self, doing: str, journal: Journal | None = None, variants: Sequence[Variant] = ()
    ) -> Capture:
        self._count += 1
        progress.tell(f"{doing} (run {self._count} of at most {_MOST_RUNS})")
        if self._input_starts >= 0:
            os.lseek(0, self._input_starts, os.SEEK_SET)
        self.applier = Applier(variants) if variants else None
        captured = self._program.run(journal, self.applier, is_quiet=self._count > 1)
        if (status := captured.status or 0) == 128 + signal.SIGINT:
            raise KeyboardInterrupt
        if self._count == 1:
            self._status = status
        elif status != self._status:
            raise (_Withdrawn if variants else LabError)(
                f"The program's first run ended with status {self._status}, but "
                f"{'one with the variants' if variants else 'a later one'} ended with {status}."
                + " To be tuned, it must do the same each time. Give it its input from a file."
                * (not variants)
            )
        return captured


class _Withdrawn(LabError):
    """The variants change what the program does, or slow it."""


def tune_program(program: Program, request: Request) -> Tuning:
    progress.say(
        f"The program will run up to {_MOST_RUNS} times. Only its first run's output is shown."
    )
    runs = _Runs(program)
    first = runs.run("capturing")
    with progress.shown("tune"):
        timeline, seconds = first.timeline, _seconds_by_kernel(first.timeline)
        if not seconds:
            raise LabError(
                " ".join(
                    [
                        f"The program launched no kernel that could be timed.{first.failure_note}",
                        *timeline.notes,
                    ]
                )
            )
        if sum(seconds.values()) < _LEAST_OF_A_RUN * _without_builds(timeline):
            spent, wall = map(format_seconds, (sum(seconds.values()), timeline.wall))
            note = (
                f"The time is not in the kernels. They take {spent} of the run's {wall}, so tuning "
                f"them cannot help much. {run_headline(timeline.trace)}."
            )
            return tuning_of([], [note, *map(str, timeline.explain())])
        hot = _hot(seconds, request)
        journal = Journal(SNAPSHOT_LIMIT, list(hot), _READ_BYTES)
        capture = runs.run("keeping the hot kernels' data", journal)
        outcomes = tune_kernels(kernels_of_capture(capture, hot, None), request)
        outcomes += _the_others(timeline, hot)
        if not _variants_of(outcomes):
            return tuning_of(outcomes)
        try:
            note = _checked(runs, capture, journal.reads, outcomes, request)
            return _timed(runs, outcomes, note)
        except _Withdrawn as error:
            return tuning_of([_withdrawn(e) for e in outcomes], [f"{error} So no variant is kept."])


def _without_builds(timeline: Timeline) -> float:
    """A driver may have the builds in its cache next time."""
    builds = timeline.spans[timeline.spans.kind == "build"]
    return max(timeline.wall - float((builds.end - builds.start).sum()), 1e-9)


def _variants_of(outcomes: Sequence[Outcome]) -> list[Variant]:
    return [variant for each in outcomes for variant in each.variants]


def _checked(
    runs: _Runs,
    capture: Capture,
    reads: Sequence[ReadBack],
    outcomes: Sequence[Outcome],
    request: Request,
) -> str:
    def reads_with(variants: Sequence[Variant]) -> list[ReadBack]:
        runs.run(
            "checking what the program reads back", journal := Journal(0, (), _READ_BYTES), variants
        )
        return journal.reads

    theirs, wishes = reads_with(_variants_of(outcomes)), request.wishes
    if runs.applier and not runs.applier.outcomes[Replacement.REPLACED]:
        raise _Withdrawn(" ".join(runs.applier.messages))
    tolerance = (
        wishes.tolerance._replace(rtol=wishes.most_error) if wishes.fast_math else wishes.tolerance
    )
    is_same, sentence = compare_reads(
        capture.replay, reads, theirs, partial(reads_with, ()), tolerance
    )
    if not is_same:
        raise _Withdrawn(sentence)
    return sentence


def _timed(runs: _Runs, outcomes: Sequence[Outcome], note: str) -> Tuning:
    """The kernels' times too are now those in the program."""
    kernels: tuple[list[dict[str, float]], ...] = [], []

    def run(variants: Sequence[Variant]) -> float:
        timeline = runs.run(
            f"timing it {'with' if variants else 'without'} the variants", None, variants
        ).timeline
        kernels[bool(variants)].append(_seconds_by_kernel(timeline))
        return timeline.wall

    before, after = (
        Candidate("the program", partial(run, own)) for own in ((), _variants_of(outcomes))
    )
    measure([before, after], _TIMING, baseline=before)
    if (whole := Speedup.of(before.samples, after.samples)).is_slower:
        raise _Withdrawn(
            f"With the variants, whose builds take time too, the whole run is {whole}."
        )
    found, notes = [], [note, *_on_starting(before.samples, after.samples)]
    for each in outcomes:
        if each.variants:
            was, now = (Timing.of([run.get(each.row.name, 0.0) for run in own]) for own in kernels)
            each = each._replace(row=each.row._replace(before=was, after=now))
            if (verdict := Speedup.between(was, now)).is_slower:
                each = _withdrawn(each, f"In the program, its variant was {verdict}.")
        found.append(each)
    is_as_timed = len(_variants_of(found)) == len(_variants_of(outcomes))
    notes += (
        [] if is_as_timed else ["A variant was then dropped, so the whole run's gain is not known."]
    )
    tuning = tuning_of(found, notes)
    if is_as_timed:
        tuning.record = tuning.record._replace(runs=(tuple(before.samples), tuple(after.samples)))
    return tuning


def _on_starting(before: Sequence[float], after: Sequence[float]) -> Iterator[str]:
    """The runs were timed from the program's start, which comes after the command's own."""
    start = perf_counter()
    subprocess.run(**running("import lab.cli.commands"), capture_output=True)
    if (seconds := perf_counter() - start) > 0.1 * (median(before) - median(after)):
        whole = Speedup.of(before, [each + seconds for each in after]).than("the program alone")
        yield (
            f"`splitlab apply` itself takes another {format_seconds(seconds)} to start, and with "
            f"that it is {whole}. To pay it only once, give it a script that runs the program many "
            "times. To avoid it, patch your sources with the diff."
        )


def _withdrawn(outcome: Outcome, *remarks: str) -> Outcome:
    if not outcome.variants:
        return outcome
    row = outcome.row._replace(replaced=0, after=outcome.row.before, changes="", remarks=remarks)
    return Outcome(row, tries=outcome.tries, job=outcome.original, original=outcome.original)
