"""The cache of built programs, which each context keeps."""

import pyopencl as cl

from lab.compiler.building import build
from lab.compiler.signature import Parameter, read_signature
from lab.compiler.source import Source
from lab.devices.pool import Context
from lab.devices.recorder import Recorder

_MOST_PROGRAMS = 256


class Program:
    """A built source, with its kernels' signatures: reading one may take another build."""

    def __init__(self, handle: cl.Program, source: Source) -> None:
        self.handle, self._source = handle, source
        self.kernel_names = [name for name in handle.kernel_names.split(";") if name]
        self._signatures: dict[str, list[Parameter]] = {}

    def signature(
        self, kernel: cl.Kernel, queue: cl.CommandQueue, recorder: Recorder
    ) -> list[Parameter]:
        name = kernel.function_name
        if name not in self._signatures:
            self._signatures[name] = read_signature(kernel, self._source, queue, recorder)
        return self._signatures[name]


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
