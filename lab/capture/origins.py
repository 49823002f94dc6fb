"""The sources of binaries that programs have fetched, kept in the user's cache folder.

A program that caches its binaries shows their source only in the run that builds them.
"""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_path

from lab.capture.programs import Unit
from lab.records.errors import LabError
from lab.records.files import replacing

_MOST_FILES = 10_000


class Origins:
    """A cache that cannot be written or read only loses sources for later captures."""

    def __init__(self) -> None:
        self._folder, self._known = (
            user_cache_path("splitlab") / "sources",
            dict[Path, list[Unit]](),
        )
        self._has_pruned = False

    def remember(self, binary: bytes, units: Sequence[Unit]) -> None:
        import msgspec

        self._known[path := self._path(binary)] = list(units)
        with suppress(LabError, OSError):
            self._folder.mkdir(parents=True, exist_ok=True)
            with replacing(path) as draft:
                draft.write_bytes(msgspec.json.encode(units))
            self._prune()

    def recall(self, binary: bytes) -> list[Unit]:
        import msgspec

        if (path := self._path(binary)) not in self._known:
            with suppress(OSError, msgspec.DecodeError):
                self._known[path] = msgspec.json.decode(path.read_bytes(), type=list[Unit])
                path.touch()
        return self._known.get(path, [])

    def _path(self, binary: bytes) -> Path:
        return self._folder / f"{hashlib.sha256(binary).hexdigest()}.json"

    def _prune(self) -> None:
        files, self._has_pruned = [] if self._has_pruned else list(self._folder.iterdir()), True
        if len(files) > _MOST_FILES:
            for oldest in sorted(files, key=lambda path: path.stat().st_mtime)[:-_MOST_FILES]:
                oldest.unlink()
