"""The texts that changes are made to: a kernel as it was given, and the user's own edits of it."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from itertools import combinations
from os import PathLike
from pathlib import Path

from lab.compiler.kernel import Kernel
from lab.compiler.preprocessor import written_kernel_names
from lab.compiler.programs import Recipe, start_build
from lab.compiler.reading import ParsedKernel, read_kernel
from lab.compiler.source import Source, read_header, read_source
from lab.compiler.variants.changes import rewritten
from lab.compiler.variants.draft import Changes, Impossible, KernelText, Rewritten, Steady
from lab.devices.discovery import Device
from lab.devices.events import Phases
from lab.devices.guard import driver_calls
from lab.devices.pool import PROCESS_POOL
from lab.devices.threads import first_done
from lab.experiments.tuning.trials import Example
from lab.jobs.job import Job
from lab.records.errors import LabError
from lab.records.variants import Conditions, Reshaping

UsersVariant = str | PathLike[str] | Kernel | Job


class Edited:
    """A text that the lab can make its changes to, if it can read it."""

    def __init__(self, source: Source, example: Example, device: Device) -> None:
        self._source, self._example, self._device = source, example, device

    def rewritten(self, steady: Steady, changes: Changes) -> Rewritten:
        if not changes.made:
            return Rewritten(self._source)
        if not self.text:
            raise Impossible
        return rewritten(self.text, steady, changes)

    @cached_property
    @driver_calls()
    def text(self) -> KernelText | None:
        example, source, name = self._example, self._source, self._example.stored.launch.name
        reading: object = example.binding.reading
        if source.text != example.job.kernel.assembled.text:
            context = PROCESS_POOL.worker(self._device, Phases()).context
            built = first_done([start_build(context, Recipe(source, "plain"))]).result()
            reading = read_kernel(source, name, built.marks, built.address_bits)
        return KernelText(source, name, reading) if isinstance(reading, ParsedKernel) else None


class UsersEdit(Edited):
    """The lab cannot know what it assumes, so it serves only launches like the checked ones."""

    def __init__(
        self, given: UsersVariant, original: Source, example: Example, device: Device
    ) -> None:
        super().__init__(source_of(given, original), example, device)
        self._sizes = (
            (given.global_size, given.local_size or ()) if isinstance(given, Job) else None
        )

    def rewritten(self, steady: Steady, changes: Changes) -> Rewritten:
        call = steady.call
        own = (
            call._replace(global_size=self._sizes[0], local_size=self._sizes[1])
            if self._sizes
            else call
        )
        made = super().rewritten(Steady(own, steady.values, True, True), changes)
        arrays = sorted(i for each in self._example.stored.arrays for i in each)
        conditions = Conditions(
            tuple((position, call.values[position]) for position in steady.values),
            tuple(pair for pair in combinations(arrays, 2) if pair not in call.overlaps),
            call.global_size,
            call.local_size,
            allows_offset=bool(call.offset),
            aligned=made.conditions.aligned,
        )
        sizes, local = made.reshaping.sizes_for(own) or call[:2]
        is_same = (sizes, local) == call[:2]
        reshaping = Reshaping() if is_same else Reshaping(local_size=local, global_size=sizes)
        return made._replace(conditions=conditions, reshaping=reshaping, passage=("", ""))


def checked_variants(variants: object) -> dict[str, UsersVariant]:
    """Files are read now, so that a missing one is known before anything runs."""
    if not isinstance(variants, Mapping | None):
        raise LabError("variants= maps names to your own kernels: {'tiled': lab.Kernel(source)}.")
    found: dict[str, UsersVariant] = {}
    for name, given in (variants or {}).items():
        if not (name and isinstance(given, str | PathLike | Kernel | Job)):
            raise LabError(
                f"The variant {name!r} needs a name, and must be a lab.Kernel, its source, a path, "
                "or a lab.Job if it has other sizes."
            )
        is_path = isinstance(given, PathLike) or (
            isinstance(given, str) and given.endswith(".cl") and "{" not in given
        )
        found[str(name)] = read_source(Path(str(given)).expanduser()) if is_path else given
    return found


def is_variant_of(given: UsersVariant, name: str) -> bool:
    kernel = given.kernel if isinstance(given, Job) else given
    if isinstance(kernel, Kernel) and kernel.name:
        return kernel.name == name
    return name in written_kernel_names(
        kernel.source if isinstance(kernel, Kernel) else str(kernel)
    )


def source_of(given: UsersVariant, original: Source) -> Source:
    """An edit has the original's macros, headers and options, unless it brings its own options."""
    kernel = given.kernel if isinstance(given, Job) else given
    if isinstance(kernel, Kernel) and kernel.options:
        return kernel.assembled
    (name, _), *headers = original.files
    known = {Path(path).name: text for path, text in headers}
    own = (
        kernel.assembled
        if isinstance(kernel, Kernel)
        else Source.assemble(
            str(kernel),
            "",
            None,
            name=name,
            read=lambda path: known.get(path.name) or read_header(path),
        )
    )
    defines = original.text.partition('#line 1 "')[0]
    text = own.text if defines in own.text else defines + own.text
    return replace(original, text=text, files=((name, own.files[0][1]), *own.files[1:]))
