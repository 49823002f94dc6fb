"""What a tuning found, as plain data and as a folder. See docs/trace-format.md."""

import json
import re
from collections.abc import Callable, Collection
from hashlib import sha256
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from lab.records.errors import LabError, trying_to
from lab.records.jsonfile import read_text, reading, refuse_if_newer
from lab.records.variants import Conditions, Reshaping, Variant

FORMAT_VERSION = 2
_MARK, _INDEX, _DIFF = "splitlab_tuning", "tuning.json", "changes.diff"

Seconds = tuple[float, float, float, int]  # a median, the ends of its interval, and the runs


class TunedKernel(NamedTuple):
    """before, after: for all of its launches, if it was timed.
    remarks: what each change was worth, or why it stays as it is.
    """

    name: str
    launches: int
    replaced: int = 0
    before: Seconds | None = None
    after: Seconds | None = None
    changes: str = ""
    remarks: tuple[str, ...] = ()


class Attempt(NamedTuple):
    kernel: str
    changes: str
    status: str
    seconds: float | None
    error: float | None
    message: str


class TuningRecord(NamedTuple):
    """runs: the seconds of a program's whole runs, without the variants and with them."""

    kernels: tuple[TunedKernel, ...] = ()
    variants: tuple[Variant, ...] = ()
    tries: tuple[Attempt, ...] = ()
    diff: str = ""
    runs: tuple[tuple[float, ...], tuple[float, ...]] | None = None
    notes: tuple[str, ...] = ()


def is_tuning(folder: Path) -> bool:
    return (folder / _INDEX).is_file()


def refuse_to_overwrite(folder: Path, names: Collection[str] | None = None) -> set[str]:
    """An earlier tuning may be replaced, but no file that the user has written or edited.

    names: of the files that are to be written, if they are known. Returns the earlier tuning's.
    """
    with trying_to("make the folder", folder):
        folder.mkdir(parents=True, exist_ok=True)
    earlier = (
        {each.file: each.saved for each in _index(folder).variants} if is_tuning(folder) else {}
    )
    for path in sorted([*folder.glob("*.cl"), *folder.glob(_DIFF)]):
        is_ours = earlier.get(path.name) == _digest(read_text(path)) or (
            path.name == _DIFF and is_tuning(folder)
        )
        if not is_ours and (names is None or path.name in (*names, *earlier)):
            why = "has been edited" if path.name in earlier else "is no part of a tuning"
            raise LabError(f"{path} {why}, and would be lost. Choose another folder.")
    return set(earlier)


def write_tuning(record: TuningRecord, folder: Path) -> None:
    files, variants = {_DIFF: record.diff}, []
    for each in record.variants:
        stem = re.sub(r"[^\w.-]", "_", each.kernel)[:100]
        taken = sum(
            bool(re.fullmatch(rf"{stem}(\.\d+)?\.cl", name, re.IGNORECASE)) for name in files
        )
        files[name := f"{stem}{f'.{taken + 1}' * bool(taken)}.cl"] = each.text
        values = {position: value.hex() for position, value in each.conditions.values}
        variants.append({
            "file": name, "saved": _digest(each.text), "kernel": each.kernel,
            "original": each.original, "device": each.device, "options": each.options,
            "conditions": each.conditions._asdict() | {"values": values},
            "launch": each.reshaping._asdict(),
        })  # fmt: skip
    tables = {key: [e._asdict() for e in getattr(record, key)] for key in ("kernels", "tries")}
    document = {_MARK: FORMAT_VERSION, "variants": variants, **tables, "runs": record.runs}
    text = json.dumps(document | {"notes": record.notes}, indent=2, ensure_ascii=False)
    files[_INDEX] = (
        re.sub(r"\[\n[-+\de.,\s]+\]", lambda found: json.dumps(json.loads(found[0])), text) + "\n"
    )
    outdated = refuse_to_overwrite(folder, files) - files.keys()
    # Written beside the old files first, so that a full disk leaves those whole.
    with trying_to("write", folder), TemporaryDirectory(dir=folder) as draft:
        for name, text in files.items():
            Path(draft, name).write_text(text, encoding="utf-8")
        for name in files:
            Path(draft, name).replace(folder / name)
        for name in outdated:
            (folder / name).unlink(missing_ok=True)


def read_tuning(folder: Path, read_source: Callable[[Path], str]) -> TuningRecord:
    from lab.records.schemas import fields

    if not is_tuning(folder):
        raise LabError(
            f"{folder} is not a tuning, since it has no {_INDEX}. `splitlab tune` makes one."
        )
    stored, variants = _index(folder), []
    for each in stored.variants:
        values = tuple((i, bytes.fromhex(value)) for i, value in each.conditions.values.items())
        conditions = Conditions(**fields(each.conditions))._replace(values=values)
        text, reshaping = read_source(path := folder / each.file), Reshaping(**fields(each.launch))
        own = each.kernel, each.original, each.device, text, each.options
        variants.append(Variant(*own, conditions, reshaping, str(path)))
    kernels = tuple(TunedKernel(**fields(each)) for each in stored.kernels)
    tries = tuple(Attempt(**fields(each)) for each in stored.tries)
    diff = read_source(folder / _DIFF) if (folder / _DIFF).exists() else ""
    return TuningRecord(kernels, tuple(variants), tries, diff, stored.runs, stored.notes)


def _index(folder: Path) -> Any:
    from lab.records import schemas  # which only a reader needs

    with reading(f"{folder / _INDEX} is damaged"):
        document = json.loads(read_text(folder / _INDEX))
        refuse_if_newer(
            folder, document.get(_MARK) if isinstance(document, dict) else None, FORMAT_VERSION
        )
        return schemas.checked(document, schemas.Tuning)


def _digest(text: str) -> str:
    return sha256("\n".join(text.strip().splitlines()).encode(errors="replace")).hexdigest()
