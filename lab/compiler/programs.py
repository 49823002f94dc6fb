"""Building sources. Each context keeps one program for a source, whatever the size of the range."""

import re
import sys
import threading
from collections import deque
from collections.abc import Hashable, Iterable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import pyopencl as cl

from lab.compiler import preprocessor
from lab.compiler.rewriting import Sizes, Style, with_copies, with_prelude
from lab.compiler.signature import SCALARS, Parameter, cannot_be_split, has_size, parameters_of
from lab.compiler.source import Source
from lab.devices import quirks
from lab.devices.guard import driver_calls
from lab.devices.pool import Context
from lab.devices.threads import in_background
from lab.records.errors import BuildError
from lab.records.files import internal_source

_MOST_PROGRAMS = 256  # that a context keeps
# Clang's "file:3:5: error: ...", which PoCL writes as "error: file:3:5: ...".
_DIAGNOSTIC = re.compile(r"^(?:(?:error|warning): )?(.+?):(\d+):\d+:")
_STANDARD_OPTION = re.compile(
    r"-I\S+|-cl-(std=CL[\w.+]+|single-precision-constant|denorms-are-zero|opt-disable|mad-enable"
    r"|no-signed-zeros|unsafe-math-optimizations|finite-math-only|fast-relaxed-math"
    r"|uniform-work-group-size|fp32-correctly-rounded-divide-sqrt|no-subgroup-ifp)"
)
_NOISE = ("clBuildProgram", "Build on <", "(options:", "(source", "Compilation ")


class Recipe(NamedTuple):
    """What a program is built from."""

    source: Source
    style: Style | None = None  # if it gets the prelude, and shows which branches the driver takes
    long_size: Sizes | None = None
    copies: tuple[str, int, tuple[int, ...]] | None = None  # as `with_copies` takes them

    def text(self, is_marked: bool) -> str:
        text = preprocessor.marked(self.source.text) if is_marked else self.source.text
        text = with_copies(text, *self.copies) if self.copies else text
        return self.with_prelude(text)

    def with_prelude(self, text: str) -> str:
        return with_prelude(text, self.style, self.long_size) if self.style else text


class BuiltProgram:
    """marks: the #if branches that its driver took, or empty if they are not known.
    holds_state: its kernels use variables at program scope, which a new build would lose.
    """

    def __init__(self, context: cl.Context, recipe: Recipe) -> None:
        self._context, self._source = context, recipe.source
        self.handle: cl.Program = None
        libraries = (replace(e, text=recipe.with_prelude(e.text)) for e in recipe.source.libraries)
        source = replace(recipe.source, libraries=tuple(libraries))
        with suppress(BuildError):  # whose message must be about the user's text alone
            self.handle = recipe.style and build(context, recipe.text(True), source)
        self.handle = self.handle or build(context, recipe.text(False), source)
        names = [name for name in self.handle.kernel_names.split(";") if name]
        self.kernel_names = [n for n in names if not n.startswith(preprocessor.MARK_PREFIX)]
        self.marks, self.holds_state = preprocessor.taken(names), False
        self.address_bits = context.devices[0].address_bits
        self.launched = set[Hashable]()  # the shapes of launch that a driver has compiled for
        self._kernels: dict[str, deque[cl.Kernel]] = {}
        self._signatures: dict[tuple[str, bool], list[Parameter]] = {}

    def kernel(self, name: str) -> cl.Kernel:
        """One that nothing else uses. An old one will do, and a new one costs 0.3 ms."""
        made = self._kernels.setdefault(name, deque())
        with suppress(IndexError):
            made.append(oldest := made.popleft())
            if sys.getrefcount(oldest) <= 3:  # the deque's, this name's and the call's own
                return oldest
        made.append(kernel := cl.Kernel(self.handle, name))
        return kernel

    def signature(self, name: str, asks_types: bool) -> list[Parameter]:
        """A kernel's parameters. `asks_types`: clang cannot say what the typedefs stand for."""
        if (key := (name, asks_types)) not in self._signatures:
            found = parameters_of(self.kernel(name), bool(self._source.binary))
            self._signatures[key] = self._with_types(found) if asks_types else found
        return self._signatures[key]

    def _with_types(self, parameters: list[Parameter]) -> list[Parameter]:
        """Drivers give a typedef's name and no more, so a small kernel asks the compiler."""
        names = sorted(
            {p.type_name for p in parameters if p.size is None and has_size(p.type_name)}
        )
        if not names or self._source.binary:
            return parameters
        wanted = " ".join(f"LAB_DESCRIBE({name})" for name in names)
        text = f"{self._source.text}\n#define LAB_TYPES {wanted}\n{internal_source('type_probe')}"
        try:
            probe = cl.Kernel(build(self._context, text, self._source), "lab_describe_types")
        except BuildError:  # an incomplete type, or a compiler that is not Clang
            return parameters
        queue, answers = cl.CommandQueue(self._context), np.empty((len(names), 2), np.uint32)
        memory = cl.Buffer(self._context, cl.mem_flags.WRITE_ONLY, answers.nbytes)
        probe(queue, (1,), (1,), memory)
        cl.enqueue_copy(queue, answers, memory)
        scalars = [None, *map(np.dtype, SCALARS.values())]
        types = {n: (int(size), scalars[i]) for n, (size, i) in zip(names, answers, strict=True)}
        return [
            replace(each, size=own[0], scalar=own[1])
            if (own := types.get(each.type_name))
            else each
            for each in parameters
        ]


_programs = WeakKeyDictionary[Context, dict[Recipe, Future[BuiltProgram]]]()
_lock = threading.Lock()


def start_build(context: Context, recipe: Recipe) -> Future[BuiltProgram]:
    """The program, which is built in the background unless the context has it already."""
    with _lock:
        known = _programs.setdefault(context, {})
        future = known.pop(recipe, None)
        if future is None or (future.done() and future.exception()):
            driver = context.handle.devices[0].platform.name
            future = in_background(BuiltProgram, context.handle, recipe, driver=driver)
        known[recipe] = future  # last, as the most recently used
        for oldest, old in (
            list(known.items())[:-_MOST_PROGRAMS] if len(known) > _MOST_PROGRAMS else ()
        ):
            if old.done() and (old.exception() or not old.result().holds_state):
                del known[oldest]
    return future


def portable_options(options: Iterable[str]) -> tuple[str, ...]:
    """The options that every driver accepts, and that bear on what the kernel computes."""
    return tuple(filter(_STANDARD_OPTION.fullmatch, options))


def build(context: cl.Context, text: str, source: Source) -> cl.Program:
    """Build `text`, which is `source` with whatever the lab adds around it."""
    options = [*_options(source, context.devices[0]), "-cl-kernel-arg-info"]
    for device in context.devices if source.device else ():  # another's binary may crash a driver
        if device.name.strip() != source.device:
            raise BuildError(
                f"This kernel is a binary for {source.device}, so it cannot run on "
                f"{device.name.strip()}."
            )
    names = " and ".join(dict.fromkeys(device.name.strip() for device in context.devices))
    try:
        with quirks.quiet_compiler():
            if source.is_spirv:
                return quirks.program_of_spirv(context, source.binary).build(options)
            if source.libraries:
                return _linked(context, [replace(source, text=text), *source.libraries])
            if source.binary:
                binaries = [source.binary] * context.num_devices
                return cl.Program(context, context.devices, binaries).build()
            return cl.Program(context, text).build(options, cache_dir=quirks.NO_BINARY_CACHE)
    except cl.Error as error:
        if pipe := preprocessor.pipe_parameter(source.text):
            raise cannot_be_split(pipe, "a pipe") from None
        if source.binary and not source.is_spirv:
            raise BuildError(
                f"{source.files[0][0]} is not a program for {names} and its driver: {error}. "
                "Choose the device that it was built for."
            ) from None
        raise BuildError(
            f"The kernel does not compile on {names}:\n{_log(error, text, source)}"
        ) from None


def _linked(context: cl.Context, units: Sequence[Source]) -> cl.Program:
    device, info = context.devices[0], "-cl-kernel-arg-info"
    # A Program that is made of the source would warn that this passes by pyopencl's cache.
    programs = (cl.Program(cl._cl._Program(context, each.text)) for each in units)
    compiled = [
        p.compile([*_options(u, device), info]) for p, u in zip(programs, units, strict=True)
    ]
    return cl.link_program(context, compiled, quirks.link_options(device))


@driver_calls()
def build_binary(device: cl.Device, text: str, source: Source) -> bytes:
    return bytes(build(cl.Context([device]), text, source).binaries[0])


def _options(source: Source, device: cl.Device) -> list[str]:
    """Drivers compile as OpenCL C 1.2 unless told otherwise, and that cannot enqueue."""
    options = [each for each in source.options if quirks.is_meant_for(device, each)]
    if not source.enqueues:
        return [quirks.language_that_it_has(device, option) for option in options]
    options = [option for option in options if not option.startswith("-cl-std=CL1")]
    if not any(option.startswith("-cl-std") for option in options):
        options.append(f"-cl-std={quirks.language_with_device_enqueue(device)}")
    return options


def _log(error: cl.Error, built: str, source: Source) -> str:
    """The compiler's messages, each with the user's line, and without pyopencl's wrapping."""
    text = str(error)
    lines = []
    for line in text.splitlines():
        if not line or line.startswith(_NOISE):
            continue
        line = quirks.honour_line_directives(line, built)
        lines.append(line)
        place = _DIAGNOSTIC.match(line)
        if place and (quoted := source.line(place[1], int(place[2]))) and quoted not in text:
            lines.append(f"    {quoted}")
    if "INVALID_BUILD_OPTIONS" in text:
        lines.append(f"The driver does not accept the options {' '.join(source.options)!r}.")
    return "\n".join(lines) or text
