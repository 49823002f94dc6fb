"""Tuning kernels one after another: the search, and the fresh check and timing of its winner."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from math import isfinite
from pathlib import Path
from tempfile import TemporaryDirectory
from time import monotonic
from typing import NamedTuple

from lab.analysis.verdict import Speedup, Timing
from lab.capture.replay import with_offset
from lab.compiler.kernel import Kernel
from lab.compiler.preprocessor import without_line_directives
from lab.compiler.programs import portable_options
from lab.compiler.source import Source
from lab.compiler.variants.draft import (
    LOSSY,
    MOST_REGISTERS,
    OF_SHAPE,
    REASONS,
    Changes,
    Impossible,
    Rewritten,
)
from lab.devices.discovery import Device
from lab.experiments.measuring import Budget
from lab.experiments.tuning.edits import Edited, UsersEdit, UsersVariant, is_variant_of
from lab.experiments.tuning.kernels import Form, Launched, Use, forms_of, items_by_sizes
from lab.experiments.tuning.patches import patch_for
from lab.experiments.tuning.search import Search, Wishes
from lab.experiments.tuning.trials import Children, Example, Try, example_of
from lab.jobs.job import Declaration, Job, data_of
from lab.records import progress
from lab.records.errors import LabError, Stopped, listed
from lab.records.names import unnumbered
from lab.records.tuningfolder import Attempt, TunedKernel, TuningRecord
from lab.records.units import counted, joined
from lab.records.variants import Call, Variant
from lab.results.tuning import Tuning, exactly, total_of

_MOST_EXAMPLES = 3  # of a variant's launches, that it is checked and timed on
_CONFIRMING = Budget(2.0, fewest=6, most=100)


class Outcome(NamedTuple):
    """Of one kernel. `patch` is its original and its variant, if it has one."""

    row: TunedKernel
    variants: tuple[Variant, ...] = ()
    tries: tuple[Attempt, ...] = ()
    patch: tuple[Source, Rewritten] | None = None
    job: Callable[[], Job] | None = None
    original: Callable[[], Job] | None = None


class Request(NamedTuple):
    variants: Mapping[str, UsersVariant]
    wishes: Wishes
    budget: float
    tried: Callable[[Sequence[Attempt]], object] = lambda _: None


def tuning_of(outcomes: Sequence[Outcome], notes: Sequence[str] = ()) -> Tuning:
    record = TuningRecord(
        kernels=tuple(each.row for each in outcomes),
        variants=tuple(own for each in outcomes for own in each.variants),
        tries=tuple(own for each in outcomes for own in each.tries),
        diff=patch_for((unnumbered(e.row.name), *e.patch) for e in outcomes if e.patch),
        notes=tuple(notes),
    )
    return Tuning(record, {each.row.name: each.job for each in outcomes if each.job})


def tune_kernels(kernels: Sequence[Launched], request: Request) -> list[Outcome]:
    """Each gets a part of what is left of the budget, by its part of the time."""
    names = [unnumbered(each.name) for each in kernels]
    for label, given in request.variants.items():
        if not any(is_variant_of(given, name) for name in names):
            raise LabError(
                f"The variant {label!r} has none of the kernels to tune: {listed(names)}."
            )
    end, outcomes = monotonic() + request.budget, []
    with ExitStack() as stack:
        pools: dict[Device, Children] = {}
        for number, kernel in enumerate(kernels):
            weights = [(each.seconds or 1) ** 0.5 for each in kernels[number:]]
            seconds = (end - monotonic()) * weights[0] / sum(weights)
            try:
                source, device = _tunable(kernel)
                if number and seconds <= 0:
                    raise LabError("The budget ran out before its turn.")
                if device not in pools:
                    pools[device] = stack.enter_context(closing(Children(device, kernel.settings)))
                with TemporaryDirectory(prefix="splitlab-") as folder, progress.within(kernel.name):
                    own = _KernelTuner(kernel, source, pools[device], request, Path(folder))
                    outcomes.append(own.tune(monotonic() + seconds))
                    end += monotonic() - own.searched_until  # the last check comes on top
            except LabError as error:
                if isinstance(error, Stopped) or (
                    kernel.seconds is None
                    and len(kernels) == 1
                    and not isinstance(error, _Untunable)
                ):
                    raise
                outcomes.append(left_alone(kernel, str(error)))
    return outcomes


def left_alone(kernel: Launched, why: str) -> Outcome:
    seconds = None if kernel.seconds is None else Timing.of([kernel.seconds])
    row = TunedKernel(
        kernel.name, len(kernel.uses) * kernel.repeat, 0, seconds, seconds, "", (why,)
    )
    return Outcome(row, job=next((each.job for each in kernel.uses if each.job), None))


class _Untunable(LabError):
    """Nothing is wrong with the kernel, but it can have no variant."""

    def __init__(self, because: str) -> None:
        super().__init__(f"It cannot have a variant, because {because}.")


def _tunable(kernel: Launched) -> tuple[Source, Device]:
    if kernel.refusal or not (kernel.source and kernel.device):
        raise _Untunable(kernel.refusal)
    if kernel.source.binary:
        raise _Untunable("it is SPIR-V" if kernel.source.is_spirv else "its source is not known")
    if kernel.source.enqueues:
        raise _Untunable("it enqueues other kernels")
    return kernel.source, kernel.device.physical


class _KernelTuner:
    def __init__(
        self, kernel: Launched, source: Source, children: Children, request: Request, folder: Path
    ) -> None:
        self._kernel, self._source, self._children = kernel, source, children
        self._request, self._folder, self._examples = request, folder, dict[int, Example]()
        self._remarks: list[str] = []

    def tune(self, deadline: float) -> Outcome:
        kernel, device, request = self._kernel, self._children.device, self._request
        main = kernel.uses[0] if kernel.seconds is None else _heaviest(kernel.uses)
        example = self._example(main)
        binding, name = example.binding, example.stored.launch.name
        if binding.program_variables:
            raise _Untunable("it uses a variable of its program, which a variant would not share")
        if binding.parameters[-1].name.startswith("lab_shift"):
            raise _Untunable("it reaches before a pointer into the middle of an allocation")
        integers = [
            i for i, e in enumerate(binding.parameters) if e.scalar and e.scalar.kind != "f"
        ]
        forms = forms_of([main, *(each for each in kernel.uses if each is not main)], integers)
        self._texts = {"": Edited(self._source, example, device)}
        for label, given in request.variants.items():
            if is_variant_of(given, name):
                self._texts[label] = UsersEdit(given, self._source, example, device)
        search = Search(self._texts, forms[0], example, self._children, request.wishes, self._tell)
        search.start()
        if not search.original.is_ok:
            raise LabError(f"Even the original fails its check. {search.original.point.message}")
        search.run(deadline - monotonic())
        self.searched_until = min(monotonic(), deadline)
        return self._outcome(search, forms, example)

    def _tell(self, tries: Sequence[Try]) -> None:
        self._request.tried([self._attempt(each) for each in tries])

    def _example(self, use: Use) -> Example:
        if id(use) not in self._examples:
            assert use.job
            self._examples[id(use)] = example_of(
                use.job(), use.call, self._children.device, self._folder
            )
        return self._examples[id(use)]

    def _outcome(self, search: Search, forms: Sequence[Form], example: Example) -> Outcome:
        kernel, best = self._kernel, search.best
        kept: dict[Rewritten, tuple[Timing, Timing]] = {}
        replaced = 0
        for made, uses in self._for_each_form(best, forms) if best is not search.original else ():
            if timings := self._confirmed(search, made, uses):
                kept[made] = _times(timings[0], len(uses)), _times(timings[1], len(uses))
                replaced += len(uses)
                if any(best.made.reshaping) and not any(made.reshaping):
                    self._remarks.append(
                        f"For {counted(len(uses) * kernel.repeat, 'launch')} that the new shape "
                        "does not fit, only the other changes are made."
                    )
        if not best.is_ok:  # wrong for one form, and so not to be trusted for any
            kept, replaced = {}, 0
        rest = exactly((len(kernel.uses) - replaced) * search.original.seconds)
        before, after = (total_of([*(e[when] for e in kept.values()), rest]) for when in (0, 1))
        if not kept:
            before = after = _times(Timing.of(search.original.point.samples), len(kernel.uses))
        scale = kernel.seconds / before.median if kernel.seconds else kernel.repeat
        remarks = [
            *(_worth(search) if kept else ()),
            *self._remarks,
            *self._other_remarks(search, bool(kept)),
        ]
        counts = len(kernel.uses) * kernel.repeat, replaced * kernel.repeat
        row = TunedKernel(
            kernel.name,
            *counts,
            _times(before, scale),
            _times(after, scale),
            best.words * bool(kept),
            tuple(remarks),
        )
        own = next((e for e in kept if e.serves(example.call)), None)
        return Outcome(
            row,
            tuple(self._variant(each, example) for each in kept),
            tuple(map(self._attempt, search.tries)),
            (self._source, own or next(iter(kept))) if kept else None,
            partial(_job_with, example.job, example.call, example.stored.launch.name, own),
            partial(_job_with, example.job, example.call, "", None),
        )

    def _for_each_form(
        self, best: Try, forms: Sequence[Form]
    ) -> Iterator[tuple[Rewritten, list[Use]]]:
        """The winner's changes with each form's constants, and the launches that they serve.

        A form whose range does not suit the winner's shape still gets its other changes.
        """
        served, unshaped = defaultdict[Rewritten, list[Use]](list), best.changes.without(*OF_SHAPE)
        for form in forms:
            for changes in [best.changes] + [unshaped] * bool(unshaped.made or best.edit):
                with suppress(Impossible):
                    made = self._texts[best.edit].rewritten(form.steady, changes)
                    terms = made.conditions, made.reshaping
                    made = next((e for e in served if (e.conditions, e.reshaping) == terms), made)
                    served[made] += [each for each in form.uses if made.serves(each.call)]
                    break
        return ((made, uses) for made, uses in served.items() if any(each.job for each in uses))

    def _confirmed(
        self, search: Search, made: Rewritten, uses: Sequence[Use]
    ) -> tuple[Timing, Timing] | None:
        """The times of one launch before and after, if the variant is right and faster."""
        best, wishes, pairs = search.best, self._request.wishes, []
        able = [each for each in uses if each.job]
        for use in {id(e): e for e in (able[0], able[-1], able[len(able) // 2])}.values():
            example, own = self._example(use), Try(best.edit, best.changes, made)
            self._children.check([own], example, wishes.tolerance, is_thorough=True)
            if own.is_lossy and own.error > wishes.most_error:
                own.refuse_as_inexact(wishes.most_error)
            best.error, original = (
                max(best.error, own.error),
                Try("", Changes(), search.original.made),
            )
            self._children.time([original, own], example, _CONFIRMING, baseline=original)
            if not (own.is_ok and original.is_ok):
                best.point = own.point if original.is_ok else original.point
                self._remarks.append(
                    f"The best variant ({best.words}) failed a further check. {best.point.message}"
                )
                return None
            pairs.append((Timing.of(original.point.samples), Timing.of(own.point.samples)))
        before, after = (
            _times(total_of(each), 1 / len(pairs)) for each in zip(*pairs, strict=True)
        )
        worst = min((Speedup.between(*each) for each in pairs), key=lambda each: each.ratio)
        verdict = worst if worst.is_slower else Speedup.between(before, after)
        if not verdict.is_faster:
            self._remarks.append(
                f"Timed afresh, the best variant ({best.words}) was {verdict.than('the original')}."
            )
        return (before, after) if verdict.is_faster else None

    def _other_remarks(self, search: Search, is_kept: bool) -> Iterator[str]:
        if is_kept and search.best.is_lossy:
            yield f"The largest relative error seen was {search.best.error:.2g}."
        if search.lossy and (gain := search.lossy[1]).is_faster:
            lossy, most = search.lossy[0], self._request.wishes.most_error
            words = joined(own for name, own in lossy.made.words if name in LOSSY)
            keywords = "fast_math=True" + f" and an rtol over {most:g}" * (lossy.error > most)
            yield (
                f"With {words}, it would be {gain} still. That can change results, so it needs "
                f"{keywords}. The largest relative error seen was {lossy.error:.2g}."
            )
        for each in (
            each for each in search.tries if each.edit and not each.changes.made and not each.is_ok
        ):
            yield f"Your variant {each.edit!r} is not used. {each.point.message}"
        if not (text := self._texts[""].text):
            yield "The lab cannot read this kernel, and so makes no variants of its own."
        elif not text.definition:
            yield "Macros hide its definition, so only its launch and its options were varied."
        if search.was_cut_short:
            yield "The budget ran out before all the variants had been tried."

    def _variant(self, made: Rewritten, example: Example) -> Variant:
        text, options = without_line_directives(made.source.text), made.source.options
        named = example.stored.launch.name, self._source.digest, self._children.device.name
        return Variant(*named, text, options, made.conditions, made.reshaping)

    def _attempt(self, own: Try) -> Attempt:
        seconds, error = (each if isfinite(each) else None for each in (own.seconds, own.error))
        return Attempt(
            self._kernel.name, own.words, own.point.status, seconds, error, own.point.message
        )


def _heaviest(uses: Sequence[Use]) -> Use:
    """Of the launches with data, one whose sizes hold the most of all the kernel's work-items."""
    items = items_by_sizes(uses)
    return max((each for each in uses if each.job), key=lambda each: items[each.call[:2]])


def _times(timing: Timing, factor: float) -> Timing:
    return Timing(timing.median * factor, timing.low * factor, timing.high * factor, timing.runs)


def _worth(search: Search) -> Iterator[str]:
    """A reason is given only for a change whose own gain is clear."""
    if search.best.edit:
        yield f"Your variant {search.best.edit!r}."
    for name, words in search.best.made.words:
        gain = search.worth.get(name)
        why = f": {gain.than('without it')}. {REASONS[name]}" if gain and gain.is_faster else "."
        yield f"{words}{why}"


def _job_with(job: Job, call: Call, name: str, made: Rewritten | None) -> Job:
    if not made:
        return job
    options = made.source.options
    if job.recorded:
        options = (*portable_options(options), *(e for e in options if MOST_REGISTERS in e))
    source = with_offset(replace(made.source, options=options), call.offset)
    sizes, local = made.reshaping.sizes_for(call) or call[:2]
    job = replace(job, kernel=Kernel.of(source, name), global_size=sizes, local_size=local or None)
    if not any(made.reshaping):
        return job
    # What was declared of the original's rows no longer holds.
    has_rows = (isinstance(each, Declaration) and each.rows for each in job.args)
    args = [data_of(e) if rows else e for e, rows in zip(job.args, has_rows, strict=True)]
    return replace(job, args=tuple(args), axis=None)
