"""Telling the layer which variants a program's kernels have. variants.c is the other side."""

import os
import socketserver
import threading
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from enum import Enum
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory

from lab.capture.layer.reading import Note, Process, Surroundings
from lab.capture.log import CaptureLog
from lab.capture.origins import Origins
from lab.compiler.preprocessor import without_comments, without_line_directives
from lab.compiler.source import Source
from lab.devices import quirks
from lab.devices.discovery import Device
from lab.records import progress
from lab.records.units import counted, joined
from lab.records.variants import ALIGNMENT, Sizes, Variant

IGNORED = (
    "The lab's layer was never loaded. Either the program made no OpenCL call, or it brings a "
    "libOpenCL of its own that ignores OPENCL_LAYERS. Replace that with ocl-icd 2.3."
)
_ANY = 2**64 - 1


class Outcome(Enum):
    """Of a launch, in the layer's order."""

    REPLACED = ""
    UNTUNED = "that had no variant"
    UNKNOWN_SOURCE = "from binaries whose source is not known"
    OTHER_SOURCE = "built from another source or with other options"
    OTHER_DEVICE = "on another device"
    OTHER_SIZES = "with other sizes"
    OTHER_VALUES = "with other values of the constants"
    OVERLAP = "on arrays that may overlap"
    MISALIGNED = f"on arrays that may not start at a multiple of {ALIGNMENT} bytes"
    UNBUILT = "whose variant does not build"
    UNSUITED = "whose arguments or sizes the variant does not take"


class Applier:
    """For one run of a program. `messages` are for its user, once it has ended."""

    def __init__(self, variants: Sequence[Variant]) -> None:
        self._variants, self.outcomes, self._failures = variants, Counter[Outcome](), list[str]()
        # Now, so that a header that cannot be read stops the run before it starts.
        self._sources = [
            Source.assemble(e.text, e.options, Path(e.file) if e.file else None) for e in variants
        ]
        self._processes, self._origins = dict[Path, Process](), Origins()

    @contextmanager
    def serving(self, logs: Path) -> Iterator[dict[str, str]]:
        """Gives the variables for the program, whose processes write their logs in `logs`."""
        answer = self._answer

        class Handler(socketserver.StreamRequestHandler):
            def handle(self) -> None:
                notes, *rest = (self.rfile.readline()[:-1] for _ in range(5))
                words = (each.decode(errors="replace").strip() for each in rest)
                self.wfile.write(answer(logs / Path(os.fsdecode(notes)).parent.name, *words))

        # A socket's path may have only 107 bytes, which the usual temporary folder may exceed.
        with TemporaryDirectory(prefix="splitlab-", dir="/tmp") as folder:
            (counts := Path(folder, "outcomes")).write_bytes(_words([0] * len(Outcome)))
            with socketserver.UnixStreamServer(f"{folder}/socket", Handler) as server:
                threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
                try:
                    names = " ".join(each.kernel for each in self._variants)
                    yield {"SPLITLAB_VARIANTS": folder, "SPLITLAB_TUNED": f" {names} "}
                finally:
                    server.shutdown()
            self.outcomes.update(dict(zip(Outcome, array("Q", counts.read_bytes()), strict=True)))
        for process in map(self._caught_up, logs.iterdir()):
            for note in process.notes:
                self._take_in(process, note)

    @property
    def messages(self) -> list[str]:
        if not self._processes:
            return [IGNORED]
        total, replaced = self.outcomes.total(), self.outcomes[Outcome.REPLACED]
        others = [
            f"{n} {each.value}" for each, n in self.outcomes.most_common() if n and each.value
        ]
        line = f"Variants replaced {replaced} of {counted(total, 'launch')}."
        return [
            *dict.fromkeys(self._failures),
            line + (f" The original ran for {joined(others)}." if others else ""),
        ]

    def report(self) -> None:
        for message in self.messages:
            progress.say(f"splitlab: {message}")

    def _caught_up(self, folder: Path) -> Process:
        """Reading the notes also keeps the sources of the binaries that the program has fetched."""
        if folder not in self._processes:
            self._processes[folder] = Process(CaptureLog("", None), folder, 0, Surroundings())
        self._processes[folder].read_objects({}, self._origins)
        return self._processes[folder]

    def _answer(self, folder: Path, build: str, handle: str, name: str, kernel: str) -> bytes:
        process = self._caught_up(folder)
        source = process.build(int(build), int(handle)).source_of(kernel)
        if isinstance(source, str) or source.binary:
            return _words([[*Outcome].index(Outcome.UNKNOWN_SOURCE), 0])
        variants, device = self._variants, process.devices.get(int(handle))
        alike = [i for i, e in enumerate(variants) if e[:2] == (kernel, source.digest)]
        rules = [self._rule(i, source, device) for i in alike if variants[i].device == name]
        refusal = Outcome.OTHER_DEVICE if alike else Outcome.OTHER_SOURCE
        return _words([[*Outcome].index(refusal), len(rules)]) + b"".join(rules)

    def _rule(self, number: int, original: Source, device: Device | None) -> bytes:
        own, variant = self._sources[number], self._variants[number]
        values, apart, *ranges, allows_offset, aligned = variant.conditions
        units = [] if _bare(own) == _bare(original) else [own, *original.libraries]
        head = [number, allows_offset, len(values), len(apart), len(units)]
        head += [word for sizes in (*ranges, *variant.reshaping) for word in _sizes(sizes)]
        key = ""
        if device and not quirks.keeps_its_builds(device.platform):
            key = f"{device.name} {device.driver_version} {original.digest} {own.digest}"
        parts = [
            _words([*chain(*apart)]),
            _words(aligned),
            _words([position for position, _ in values]),
        ]
        parts += [self._origins.variants_binary(key) if key else b"", key.encode()]
        parts += [value for _, value in values]
        for each in units:
            parts += [" ".join(each.options).encode(), each.text.encode(errors="replace")]
        return _words(head) + b"".join(_words([len(each)]) + each for each in parts)

    def _take_in(self, process: Process, note: Note) -> None:
        if note["what"] == "unbuilt":
            log = process.text(note["log"])
            self._failures.append(self._failure(note["variant"], note["status"], log))
        elif note["what"] == "kept" and (offset := dict(note["codes"]).get(note["device"])):
            binary = process.stored(offset).tobytes()
            self._origins.keep_variants_binary(process.text(note["key"]), binary)

    def _failure(self, number: int, status: int, log: str) -> str:
        variant, text = self._variants[number], self._sources[number].text
        lines = [quirks.honour_line_directives(line, text) for line in log.splitlines() if line]
        which = variant.file or f"The variant of {variant.kernel}"
        said = "\n".join(lines) or f"The driver gave error {status}."
        return f"{which} does not build on {variant.device}, so the original kernel ran:\n{said}"


def _bare(source: Source) -> str:
    """Equal for texts that differ only in their comments and indentation."""
    lines = without_line_directives(without_comments(source.text)).splitlines()
    return replace(source, text="\n".join(filter(None, map(str.strip, lines))), libraries=()).digest


def _words(numbers: Sequence[int]) -> bytes:
    return array("Q", numbers).tobytes()


def _sizes(sizes: Sizes | None) -> tuple[int, ...]:
    return (_ANY, 0, 0, 0) if sizes is None else (len(sizes), *sizes, 0, 0, 0)[:4]
