"""The variants as one patch for the user's files."""

import difflib
from collections.abc import Iterable, Iterator
from pathlib import Path

from lab.compiler.preprocessor import without_line_directives
from lab.compiler.source import Source
from lab.compiler.variants.draft import Rewritten


def patch_for(changes: Iterable[tuple[str, Source, Rewritten]]) -> str:
    """Each change is a kernel's name, its original, and its variant. They may share a file."""
    files: dict[str, tuple[str, str]] = {}  # the name and the new text, by the old text
    apart = []
    for kernel, original, made in changes:
        for name, old, new in _changed_files(original, made):
            name, latest = files.get(old, (_shown(name, kernel), old))
            if latest == old:
                files[old] = name, new
            elif made.passage[0] and made.passage[0] in latest:
                files[old] = name, latest.replace(*made.passage, 1)
            else:
                apart.append((name, old, new))
    return "".join(
        _diff(*each) for each in [*((n, old, new) for old, (n, new) in files.items()), *apart]
    )


def _changed_files(original: Source, made: Rewritten) -> Iterator[tuple[str, str, str]]:
    (main, _), own = original.files[0], dict(made.source.files)
    own[main] = made.source.files[0][1]
    changed = [(name, old, own[name]) for name, old in original.files if own.get(name, old) != old]
    yield from changed
    if not changed:  # the kernel may lie across several files
        yield "<source>", *(without_line_directives(e.text) for e in (original, made.source))  # type: ignore[misc]


def _shown(name: str, kernel: str) -> str:
    """A source that a program gave as a string has no file, and goes by its kernel."""
    if name.startswith("<"):
        return f"{kernel}.cl"
    path = Path(name).resolve()
    return path.relative_to(Path.cwd()).as_posix() if path.is_relative_to(Path.cwd()) else path.name


def _diff(name: str, old: str, new: str) -> str:
    lines = difflib.unified_diff(
        old.splitlines(True), new.splitlines(True), f"a/{name}", f"b/{name}"
    )
    return "".join(e if e.endswith("\n") else f"{e}\n\\ No newline at end of file\n" for e in lines)
