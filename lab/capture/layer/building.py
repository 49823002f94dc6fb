"""Compiling the layer, once for each version of its source, with the clang that reads kernels."""

import hashlib
import platform
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

from platformdirs import user_cache_path

from lab.compiler.clang import c_compiler
from lab.records.errors import LabError, trying_to

_FLAGS = "-O2 -s -shared -fPIC -fvisibility=hidden -pthread -Wl,-z,nodelete"


def built_layer() -> Path:
    sources = sorted(Path(__file__).parent.glob("*.[ch]"))
    system = repr([_FLAGS, platform.machine(), platform.libc_ver()]).encode()
    digest = hashlib.sha256(system + b"".join(path.read_bytes() for path in sources)).hexdigest()
    library = user_cache_path("splitlab") / f"layer-{digest[:16]}.so"
    if library.exists():
        return library
    with trying_to("write", library):
        library.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=library.parent) as folder:
            draft = Path(folder, library.name)
            compile_c([*_FLAGS.split(), *(path for path in sources if path.suffix == ".c")], draft)
            return draft.replace(library)


def compile_c(arguments: list[str | Path], output: Path) -> None:
    command = [*c_compiler(), *arguments, "-o", output]
    with trying_to("run", command[0]):
        done = subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace")
    if done.returncode:
        raise LabError(f"{command[0]} could not compile {output.name}:\n{done.stderr.strip()}")
