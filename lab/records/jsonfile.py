"""JSON as profilers leave it: perhaps gzipped, perhaps cut short by a crash."""

import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lab.records.errors import LabError
from lab.records.units import format_bytes

LARGEST_BYTES = 2 * 2**30  # unpacked; about ten million spans
_BETWEEN_ITEMS = re.compile(r"[\s,]*")


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = b"" if path.stat().st_size > LARGEST_BYTES else file.read()
        if data.startswith(b"\x1f\x8b"):  # unlike gzip.open, this gives what a cut file holds
            data = zlib.decompressobj(wbits=31).decompress(data, LARGEST_BYTES + 1)
    except OSError as error:
        raise LabError(f"Cannot read {path}: {error.strerror}.") from error
    except zlib.error as error:
        raise LabError(f"{path} is a damaged gzip file: {error}.") from error
    if max(len(data), path.stat().st_size) > LARGEST_BYTES:
        raise LabError(f"{path} holds over {format_bytes(LARGEST_BYTES)}. Trace a shorter run.")
    return data.decode(json.detect_encoding(data), errors="replace").lstrip()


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
                return
            try:
                item, position = decode(text, position)
            except json.JSONDecodeError:
                if text.count('"ph"', position) > 1 or text.rstrip().endswith("]"):
                    raise  # damage in the middle, and no crash
                self.was_cut = True
                return
            yield item
