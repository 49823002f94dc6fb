"""The sources of binaries that programs have fetched, kept in the user's cache folder.

A program that caches its binaries shows their source only in the run that builds them. The binaries
of variants are kept in the same folder.
"""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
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
        self._write(path, msgspec.json.encode(units))

    def keep_variants_binary(self, key: str, binary: bytes) -> None:
        self._write(self._path(key.encode()).with_suffix(".bin"), binary)

    def variants_binary(self, key: str) -> bytes:
        with suppress(OSError):
            return self._path(key.encode()).with_suffix(".bin").read_bytes()
        return b""

    def _write(self, path: Path, contents: bytes) -> None:
        with suppress(LabError, OSError):
            self._folder.mkdir(parents=True, exist_ok=True)
            with replacing(path) as draft:
                draft.write_bytes(contents)
            self._prune()

    def recall(self, binary: bytes, build: Unit) -> list[Unit]:
        """`build` has the options that the binary was built with, and no text."""
        import msgspec

        if (path := self._path(binary)) not in self._known:
            with suppress(OSError, msgspec.DecodeError):
                self._known[path] = msgspec.json.decode(path.read_bytes(), type=list[Unit])
                path.touch()
        if path not in self._known and (text := self._in_pyopencls_cache(binary)):
            return [build._replace(text=text).with_files()]
        return self._known.get(path, [])

    def _in_pyopencls_cache(self, binary: bytes) -> str:
        """It keeps the source beside the binary, and builds that with the source's own options."""
        for path in self._pyopencls_binaries.get(len(binary), ()):
            with suppress(OSError):
                if path.read_bytes() == binary:
                    return path.with_name("source.cl").read_text("utf-8", "replace")
        return ""

    @cached_property
    def _pyopencls_binaries(self) -> dict[int, list[Path]]:
        by_size = defaultdict[int, list[Path]](list)
        for path in user_cache_path("pyopencl", "pyopencl").glob("*compiler-cache*/*/binary"):
            with suppress(OSError):
                by_size[path.stat().st_size].append(path)
        return by_size

    def _path(self, binary: bytes) -> Path:
        return self._folder / f"{hashlib.sha256(binary).hexdigest()}.json"

    def _prune(self) -> None:
        files, self._has_pruned = [] if self._has_pruned else list(self._folder.iterdir()), True
        if len(files) > _MOST_FILES:
            for oldest in sorted(files, key=lambda path: path.stat().st_mtime)[:-_MOST_FILES]:
                oldest.unlink()
