"""JSON as profilers leave it: perhaps gzipped, perhaps cut short by a crash."""

import json
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lab.records.errors import LabError, trying_to
from lab.records.units import format_bytes

LARGEST_BYTES = 2 * 2**30  # unpacked; about ten million spans
GZIP_MAGIC = b"\x1f\x8b"
_BETWEEN_ITEMS = re.compile(r"[\s,]*")


def read_text(path: Path) -> str:
    with trying_to("read", path):
        _refuse_if_too_large(path, path.stat().st_size)
        data = path.read_bytes()
    if data.startswith(GZIP_MAGIC):
        try:  # unlike gzip.open, this gives what a cut file holds
            data = zlib.decompressobj(wbits=31).decompress(data, LARGEST_BYTES + 1)
        except zlib.error as error:
            raise LabError(f"{path} is a damaged gzip file: {error}.") from error
        _refuse_if_too_large(path, len(data))
    return data.decode(json.detect_encoding(data), errors="replace").lstrip()


@contextmanager
def reading(damage: str) -> Iterator[None]:
    """Around the parsing and checking of a file. `damage` begins the message if either fails."""
    try:
        yield
    except RecursionError:
        raise LabError(f"{damage}: its values are nested too deeply.") from None
    except ValueError as error:
        raise LabError(f"{damage}: {error}.") from error


def refuse_if_newer(path: Path, version: object, newest: int) -> None:
    if not isinstance(version, int | float) or not version >= 1:
        raise ValueError("its format's version is not a number from 1 up")
    if version > newest:
        raise LabError(
            f"{path} has format version {version}, and this Splitlab reads up to {newest}. "
            "Upgrade Splitlab."
        )


def _refuse_if_too_large(path: Path, size: int) -> None:
    if size > LARGEST_BYTES:
        raise LabError(f"{path} holds over {format_bytes(LARGEST_BYTES)}. Trace a shorter run.")


class OpenArray:
    """The items of a JSON array, one at a time. Its floats stay text: a thread may be called 1.10.

    After iterating, `was_cut` says whether the closing bracket was missing.
    """

    def __init__(self, text: str) -> None:
        self._text = text
        self.was_cut = False

    def __iter__(self) -> Iterator[Any]:
        text, position = self._text, 1
        decode = json.JSONDecoder(parse_float=str, strict=False).raw_decode
        while True:
            gap = _BETWEEN_ITEMS.match(text, position)
            position = gap.end() if gap else position
            if text.startswith("]", position):
                if text[position + 1 :].strip():  # such as a second file, joined on
                    raise json.JSONDecodeError("Extra data", text, position + 1)
                return
            try:
                item, position = decode(text, position)
            except json.JSONDecodeError:
                if text.count('"ph"', position) > 1 or text.rstrip().endswith("]"):
                    raise  # damage in the middle, and no crash
                self.was_cut = True
                return
            yield item
