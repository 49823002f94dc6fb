"""A job with other macros or sizes, on the same arrays."""

import re
from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import Any

from lab.compiler.preprocessor import without_comments
from lab.jobs.work import Work, jobs_of, with_jobs
from lab.records.errors import LabError, listed

Edits = tuple[tuple[str, Any], ...]

_SIZES = ("local_size", "global_size")
_MACRO = re.compile(r"-D([A-Za-z_]\w*)")


def is_edit(name: str) -> bool:
    return name in _SIZES or bool(_MACRO.fullmatch(name))


def macros_in(edits: Edits) -> dict[str, Any]:
    return {name[2:]: value for name, value in edits if name not in _SIZES}


def meant_edits(changes_answer: str | Iterable[str], edits: Collection[str]) -> tuple[str, ...]:
    """The grid's names for those that the user gave, in which a macro needs no -D."""
    given = [changes_answer] if isinstance(changes_answer, str) else changes_answer
    meant = tuple(name if name in edits else f"-D{name}" for name in given)
    if unknown := [name for name in meant if name not in edits]:
        raise LabError(f"changes_answer= names {listed(unknown)}, which the grid does not vary.")
    return meant


def edited(work: Work, edits: Edits) -> Any:
    """Every job of a chain or a list gets the same edits."""
    if not edits:
        return work
    sizes = {name: value for name, value in edits if name in _SIZES}
    macros = macros_in(edits)
    jobs = [replace(job, kernel=job.kernel.defining(macros), **sizes) for job in jobs_of(work)]
    return with_jobs(work, jobs)


def refuse_idle_macros(work: Work, names: Iterable[str]) -> None:
    """Refuse a macro that can have no effect, or a sweep would rank one kernel against itself."""
    sources = [job.kernel.assembled for job in jobs_of(work)]
    text = without_comments("\n".join(text for each in sources for _, text in each.files))
    whole = without_comments("\n".join(each.text for each in sources))
    for macro in (name[2:] for name in names if name not in _SIZES):
        uses = re.sub(rf"#\s*(define|undef)\s+{macro}\b", "", whole)
        if not re.search(rf"\b{macro}\b|##", uses):
            raise LabError(f"The grid varies -D{macro}, but the source does not use {macro}.")
        definition = re.search(rf"#\s*define\s+{macro}\b", text)
        if definition and not re.search(r"#\s*if", text[: definition.start()]):
            raise LabError(
                f"The source defines {macro} itself, which overrides -D{macro}. "
                f"Put that line between #ifndef {macro} and #endif."
            )
