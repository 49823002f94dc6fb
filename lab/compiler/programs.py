"""The cache of built programs, which each context keeps."""

import pyopencl as cl

from lab.compiler import branches
from lab.compiler.building import build
from lab.compiler.clang import Unreadable
from lab.compiler.reading import Reading, read_kernel
from lab.compiler.signature import Parameter, read_signature
from lab.compiler.source import Source
from lab.devices.pool import Context
from lab.devices.recorder import Recorder

_MOST_PROGRAMS = 256


class Program:
    """A built source, with its kernels' signatures: reading one may take another build."""

    def __init__(self, handle: cl.Program, source: Source) -> None:
        self.handle, self._source = handle, source
        names = [name for name in handle.kernel_names.split(";") if name]
        self.kernel_names = [name for name in names if not name.startswith(branches.PREFIX)]
        self._marks = branches.taken(names)
        self._readings: dict[str, Reading | Unreadable] = {}
        self._signatures: dict[str, list[Parameter]] = {}

    def signature(
        self, kernel: cl.Kernel, queue: cl.CommandQueue, recorder: Recorder
    ) -> list[Parameter]:
        name = kernel.function_name
        if name not in self._signatures:
            self._signatures[name] = read_signature(kernel, self._source, queue, recorder)
        return self._signatures[name]

    def reading(
        self, name: str, source: Source, parameters: list[Parameter], recorder: Recorder
    ) -> Reading | Unreadable:
        """Read a kernel of `source`, with the #if branches that this program's driver took."""
        if name not in self._readings:
            bits = self.handle.devices[0].address_bits
            with recorder.phase("setup", f"read {name}"):
                self._readings[name] = read_kernel(source, name, parameters, self._marks, bits)
        return self._readings[name]


def program_for(
    context: Context, text: str, source: Source, recorder: Recorder, name: str
) -> Program:
    """Build `text` in a context, unless it has been built there already."""
    programs, key = context.programs, (text, source.options, source.binary)
    program: Program | None = programs.pop(key, None)
    if program is None:
        with recorder.phase("build", name):
            program = Program(build(context.handle, text, source), source)
    programs[key] = program  # last, as the most recently used
    if len(programs) > _MOST_PROGRAMS:
        del programs[next(iter(programs))]
    return program
