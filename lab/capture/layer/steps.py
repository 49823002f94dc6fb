"""Giving a journal the launches, fills, copies and uploads that the layer noted."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from lab.capture.journal import UNSET, BufferRange, Journal, Taken, Unusable
from lab.capture.layer.reading import Note, Process
from lab.compiler import spirv
from lab.compiler.reading import ParsedKernel, start_reading
from lab.compiler.source import Source
from lab.memory.images import KINDS, kind_of
from lab.records.errors import LabError
from lab.records.launches import ImageLayout, Launch, Rectangle, SamplerModes

_UNUSABLE = {
    "unset": UNSET,
    "pipe": Unusable("is a pipe"),
    "stray": Unusable("points to memory that is not an allocation of SVM or USM"),
}
_HOLDS_POINTERS = "holds pointers, which would mean nothing in a copy of its data"


def read_steps(process: Process, journal: Journal) -> None:
    reader = _Reader(process, journal)
    for note in _with_results(process.notes):
        if note["thread"] not in process.around.ignored:
            reader.read(note)


def _with_results(notes: Sequence[Note]) -> list[Note]:
    """Results, or a withdrawal, are of their thread's latest launch or copy.

    A result with a minus sign lies in a place that later steps overwrite, so only the last has it.
    """
    latest: dict[int, Note] = {}
    holders: dict[int, tuple[list[int], int]] = {}
    for note in notes:
        if note["what"] in ("launch", "copy"):
            latest[note["thread"]] = note
        elif note["what"] in ("results", "withdrawn") and (step := latest.pop(note["thread"], {})):
            step |= {"results": note["results"], "is_withdrawn": note["what"] == "withdrawn"}
            for place, offset in enumerate(note["results"]):
                if offset < 0:
                    note["results"][place], holders[-offset] = 0, (note["results"], place)
    for offset, (results, place) in holders.items():
        results[place] = offset
    return [note for note in notes if not note.get("is_withdrawn")]


class _Reader:
    def __init__(self, process: Process, journal: Journal) -> None:
        self._process, self._journal = process, journal
        self._snapshots: dict[int, int | None] = {0: None}  # their numbers, by offset

    def read(self, note: Note) -> None:
        results = iter(note.get("results", ()))
        match note["what"]:
            case "changed":
                self._journal.changed(self._region(note))
            case "setting":
                self._journal.saw_setting(*self._process.text(note["text"]).split("=", 1))
            case "read":
                data = self._process.stored(note["data"]).copy() if note["data"] else None
                self._journal.read_back(self._region(note), note["digest"], data)
            case "fill":
                pattern = self._process.stored(note["pattern"]).tobytes()
                self._journal.filled(self._region(note), pattern)
            case "copy":
                shape = note.get("rectangle")
                rectangle = Rectangle(*map(tuple, shape)) if shape else None
                ends = self._taken(note["source"], iter(())), self._taken(note["target"], results)
                self._journal.copied(*ends, rectangle)
            case "launch":
                self._launched(note, results)

    def _launched(self, note: Note, results: Iterator[int]) -> None:
        process = self._process
        name, built, entry = process.kernel(note["name"], note["build"], note["queue"])
        source, args = built.source_of(entry), list[Any]()
        holders = list[int]()
        embedded: dict[tuple[int, int], Taken] = {}  # by a value's position, and a byte in it
        for position, (sort, first, *rest) in enumerate(note["args"]):
            if sort == "view":
                args.append(self._taken(first, results))
                holders += [position] * first["holds_pointers"]
            elif sort == "value":
                value = bytearray(process.stored(first))
                for byte, view in rest:
                    embedded[position, byte] = self._taken(view, results)
                    value[byte : byte + 8] = bytes(8)
                    holders += [position] * view["holds_pointers"]
                args.append(bytes(value))
            elif sort == "sampler":
                args.append(SamplerModes(bool(first), *rest))
            else:
                args.append(first if sort == "local" else _UNUSABLE[sort])
        if embedded and isinstance(source, Source):
            source = _taking_pointers(source, entry, tuple(embedded))
        if holders and _may_follow_pointers(source, entry):
            source = f"argument {holders[0]} {_HOLDS_POINTERS}"
        local, offset = (tuple(note[key]) or None for key in ("local", "offset"))
        if isinstance(source, Source) and source.binary and any(offset or ()):
            source = "it has a global offset, which a job can have only if there is a source"
        device = (
            process.queues[note["queue"]][0].device.name if note["queue"] in process.queues else ""
        )
        launch = Launch(name, device, None, tuple(note["global"]), local, offset, ())
        launch = launch._replace(entry=entry if entry != name else "")
        self._journal.launched(launch, source, [*args, *embedded.values()])

    def _region(self, view: Note) -> BufferRange:
        serial, *rest = view["region"]
        return BufferRange((self._process.number, serial), *rest)

    def _taken(self, view: Note, results: Iterator[int]) -> Taken:
        if "snapshot" not in view:
            return Taken(self._region(view))
        image = None
        if "image" in view:
            type_, order, channel_type, *sizes = view["image"]
            kind = kind_of(type_)
            image = ImageLayout(kind, order, channel_type, tuple(sizes[: KINDS[kind][1]]))
        before, after = self._snapshot(view["snapshot"]), self._snapshot(next(results, 0))
        has_changed = None if view["has_changed"] < 0 else bool(view["has_changed"])
        region, lack = self._region(view), view["lack"]
        return Taken(region, before, lack, after, has_changed, view["offset"], image)

    def _snapshot(self, offset: int) -> int | None:
        if offset not in self._snapshots:
            self._snapshots[offset] = self._journal.add(self._process.stored(offset).copy())
        return self._snapshots[offset]


def _may_follow_pointers(source: Source | str, entry: str) -> bool:
    """Memory that was never written may hold old addresses, which do no harm unless used."""
    if isinstance(source, str):
        return False
    is_readable = source.is_spirv or not source.binary
    reading = start_reading(source, entry).result() if is_readable else None
    return not isinstance(reading, ParsedKernel) or reading.follows_pointers


@lru_cache(maxsize=64)
def _taking_pointers(
    source: Source, entry: str, places: tuple[tuple[int, int], ...]
) -> Source | str:
    """SYCL passes the pointers that a lambda captures in one struct. They become parameters."""
    refusal = f"argument {places[0][0]} {_HOLDS_POINTERS}"
    try:
        binary = spirv.with_pointers(source.binary, entry, places) if source.is_spirv else b""
    except LabError:
        return refusal
    return replace(source, binary=binary) if binary else refusal
