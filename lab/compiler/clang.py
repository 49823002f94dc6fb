"""The lab's own clang, which gives a source's IR, its syntax tree, and its preprocessed text.

In the IR every helper is inlined and variables are in registers. Nothing else is optimised, so each
guard still stands before the index that it protects.
"""

import json
import math
import os
import re
import subprocess
import sys
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from lab.records.errors import LabError
from lab.records.files import internal_source

VARIABLE = "SPLITLAB_CLANG"
_FLAGS = (
    "-x cl -w -target spir64 -cl-no-stdinc -Xclang -fdeclare-opencl-builtins "
    "-fno-caret-diagnostics -Wno-int-conversion -Wno-incompatible-pointer-types -Wno-implicit-int"
)
_IR_FLAGS = (
    "-S -emit-llvm -O1 -Xclang -disable-llvm-passes -Xclang -disable-lifetime-markers "
    "-gline-tables-only -o -"
)
_NOT_INLINED = re.compile(" noinline| optnone")
_INTEGERS = ("char", "uchar", "short", "ushort", "int", "uint", "long", "ulong")
_CONSTANTS = {
    "E": math.e, "LOG2E": 1 / math.log(2), "LOG10E": 1 / math.log(10), "LN2": math.log(2),
    "LN10": math.log(10), "PI": math.pi, "PI_2": math.pi / 2, "PI_4": math.pi / 4,
    "1_PI": 1 / math.pi, "2_PI": 2 / math.pi, "2_SQRTPI": 2 / math.sqrt(math.pi),
    "SQRT2": math.sqrt(2), "SQRT1_2": math.sqrt(0.5),
}  # fmt: skip


class Unreadable(Exception):
    """The lab cannot tell what this kernel does. The message says why."""


def compile_source(text: str, options: Sequence[str]) -> str:
    """The IR of a whole source."""
    done = _clang(_header() + text, [*_IR_FLAGS.split(), *options])
    if done.returncode:
        errors = [line for line in done.stderr.splitlines() if "error" in line]
        raise Unreadable(f"clang rejects the source ({[*errors, done.stderr.strip()][0]})")
    return done.stdout


def preprocessed(text: str, options: Sequence[str] = ()) -> str:
    return _clang(text, ["-E", "-P", *options]).stdout


def syntax_trees(text: str, name: str) -> tuple[list[Any], int, bool]:
    """The declarations whose names contain `name`, the byte at which `text` starts for them, and
    whether it has no errors. Those inside a function do not hide it.
    """
    dump = ["-Xclang", "-ast-dump=json", "-Xclang", f"-ast-dump-filter={name}"]
    done = _clang(_header() + text, ["-fsyntax-only", "-cl-std=CL2.0", "-ferror-limit=0", *dump])
    trees = re.findall(r"(?ms)^{$.*?^}", done.stdout)
    return list(map(json.loads, trees)), len(_header().encode()), not done.returncode


def _clang(text: str, options: Sequence[str]) -> subprocess.CompletedProcess[str]:
    command = [*_command(), *_FLAGS.split(), *options, "-"]
    try:
        return subprocess.run(
            command,
            input=text,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,  # or a Ctrl-C would kill it, and pass for a rejected source
        )
    except OSError as error:
        raise LabError(
            f"Cannot run {command[0]}, the clang that reads kernels: {error.strerror}. "
            f"Set {VARIABLE} to a clang, or unset it to use that of the ziglang package."
        ) from None


def c_compiler() -> list[str]:
    """The command for the same clang, with a linker and the C library's headers."""
    return _command("cc")


def _command(tool: str = "clang") -> list[str]:
    if chosen := os.environ.get(VARIABLE):
        return [chosen]
    if not (package := find_spec("ziglang")) or not package.origin:
        raise LabError(
            f"The lab reads kernels with clang. Run `pip install ziglang`, or set {VARIABLE}."
        )
    return [str(Path(package.origin).with_name("zig")), tool]


@lru_cache(maxsize=16)
def translated(spirv: bytes) -> str:
    """The IR of a SPIR-V module, by the translator that comes with PoCL."""
    import llvmlite.binding as llvm

    folders = [Path(sys.prefix, "bin"), *map(Path, os.get_exec_path())]
    if not (translator := next((p for f in folders for p in sorted(f.glob("llvm-spirv*"))), None)):
        raise Unreadable("it is SPIR-V, and there is no llvm-spirv to translate it")
    try:
        with TemporaryDirectory() as folder:  # it cannot read from a pipe
            (path := Path(folder, "module.spv")).write_bytes(spirv)
            command = [str(translator), "-r", "--spirv-ext=+all", "-o", "-", str(path)]
            done = subprocess.run(command, capture_output=True, start_new_session=True)
        if done.returncode:
            raise RuntimeError(done.stderr.decode(errors="replace").strip().partition("\n")[0])
        return str(llvm.parse_bitcode(done.stdout, llvm.create_context()))
    except (OSError, RuntimeError) as error:
        raise Unreadable(f"{translator.name} cannot translate its SPIR-V ({error})") from None


def inlined(ir: str, name: str, libraries: Sequence[str] = ()) -> str:
    """The IR of one kernel, with the types, variables and source locations that it refers to."""
    import llvmlite.binding as llvm  # here, since `import lab` must not load it

    def parsed(text: str) -> Any:
        # Functions share lists of attributes, and these two would keep a helper from being inlined.
        kept = re.sub(r"(?m)^attributes.*", lambda line: _NOT_INLINED.sub("", line[0]), text)
        # An older clang lets a kernel call another directly, which a newer LLVM forbids.
        kept = kept.replace(" spir_kernel ", " ")
        return llvm.parse_assembly(
            re.sub(r"(?m)^(attributes.*\{) \}", r"\1 nounwind }", kept), context
        )

    try:
        context = llvm.create_context()
        module = parsed(ir)
        for library in libraries:
            module.link_in(parsed(library))
        module.verify()  # or a pass would abort the process
    except RuntimeError as error:
        raise Unreadable(f"llvmlite cannot read this clang's output ({error})") from None
    for function in module.functions:
        if not function.is_declaration and function.name != name:
            function.linkage = "internal"
            function.add_function_attribute("alwaysinline")
    llvm.initialize_native_target()
    machine = llvm.Target.from_default_triple().create_target_machine()
    passes = llvm.create_new_module_pass_manager()
    passes.add_global_dead_code_eliminate_pass()
    passes.add_always_inliner_pass()
    passes.add_sroa_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return str(module)


@cache
def _header() -> str:
    """The types and constants of OpenCL C. Clang itself declares the functions."""
    return internal_source("declarations") + "\n".join([*_generated(), ""])


def _generated() -> Iterator[str]:
    for scalar in (*_INTEGERS, "half", "float", "double"):
        yield f"#define as_{scalar}(x) __builtin_astype((x), {scalar})"
        for n in (2, 3, 4, 8, 16):
            yield f"typedef {scalar} {scalar}{n} __attribute__((ext_vector_type({n})));"
            yield f"#define as_{scalar}{n}(x) __builtin_astype((x), {scalar}{n})"
    for prefix, dtype, suffix in (("HALF", "f2", "h"), ("FLT", "f4", "f"), ("DBL", "f8", "")):
        info = np.finfo(dtype)
        for key, value in {"MAX": info.max, "MIN": info.tiny, "EPSILON": info.eps}.items():
            yield f"#define {prefix}_{key} {float(value).hex()}{suffix}"
        counts = {"DIG": info.precision, "MANT_DIG": info.nmant + 1, "RADIX": 2}
        counts |= {"MAX_EXP": info.maxexp, "MIN_EXP": info.minexp + 1}
        counts |= {"MAX_10_EXP": int(math.log10(info.max))}
        counts |= {"MIN_10_EXP": int(math.log10(info.tiny))}
        yield from (f"#define {prefix}_{key} ({count})" for key, count in counts.items())
        ending = suffix and f"_{suffix.upper()}"
        yield from (f"#define M_{key}{ending} {x}{suffix}" for key, x in _CONSTANTS.items())
