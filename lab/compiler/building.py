"""Building a source so that it can be launched in chunks."""

import re
from collections.abc import Iterable
from functools import cache

import pyopencl as cl

from lab.compiler import long_ranges
from lab.compiler.c_text import may_ask_about_range
from lab.compiler.source import Source
from lab.devices import quirks
from lab.devices.guard import driver_calls
from lab.records.errors import BuildError
from lab.records.paths import KERNELS

# Clang's "file:3:5: error: ...", which PoCL writes as "error: file:3:5: ...".
_DIAGNOSTIC = re.compile(r"^(?:(?:error|warning): )?(.+?):(\d+):\d+:")
_STANDARD_OPTION = re.compile(
    r"-I\S+|-cl-(std=CL[\w.+]+|single-precision-constant|denorms-are-zero|opt-disable|mad-enable"
    r"|no-signed-zeros|unsafe-math-optimizations|finite-math-only|fast-relaxed-math"
    r"|uniform-work-group-size)"
)
_NOISE = ("clBuildProgram", "Build on <", "(options:", "(source", "Compilation ")


@cache
def internal_source(name: str) -> str:
    return (KERNELS / "internal" / f"{name}.cl").read_text(encoding="utf-8")


def portable_options(options: Iterable[str]) -> tuple[str, ...]:
    """The options that every driver accepts, and that bear on what the kernel computes."""
    return tuple(filter(_STANDARD_OPTION.fullmatch, options))


def splittable(text: str, global_size: tuple[int, ...]) -> str:
    """The source behind the prelude that makes a chunk look like the whole launch."""
    sizes = (*global_size, 1, 1)[:3] if may_ask_about_range(text) else ()
    defines = "".join(f"#define LAB_SIZE_{d} {size}UL\n" for d, size in enumerate(sizes))
    return defines + long_ranges.prelude_defines(global_size) + internal_source("prelude") + text


def build(context: cl.Context, text: str, source: Source) -> cl.Program:
    """Build `text`, which is `source` with whatever the lab adds around it."""
    options = [*_options(source, context.devices[0]), "-cl-kernel-arg-info"]
    names = " and ".join(dict.fromkeys(device.name.strip() for device in context.devices))
    try:
        with quirks.quiet_compiler():
            if source.binary:
                binaries = [source.binary] * context.num_devices
                return cl.Program(context, context.devices, binaries).build()
            return cl.Program(context, text).build(options, cache_dir=quirks.NO_BINARY_CACHE)
    except cl.Error as error:
        if source.binary:
            raise BuildError(
                f"{source.files[0][0]} is not a program for {names} and its driver: {error}. "
                "Choose the device that it was built for."
            ) from None
        raise BuildError(
            f"The kernel does not compile on {names}:\n{_log(error, text, source)}"
        ) from None


@driver_calls()
def build_binary(device: cl.Device, text: str, source: Source) -> bytes:
    return bytes(build(cl.Context([device]), text, source).binaries[0])


def _options(source: Source, device: cl.Device) -> list[str]:
    """Drivers compile as OpenCL C 1.2 unless told otherwise, and that cannot enqueue."""
    if not source.enqueues:
        return list(source.options)
    options = [option for option in source.options if not option.startswith("-cl-std=CL1")]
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
