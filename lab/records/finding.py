"""What `explain` and `advise` return."""

import html
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lab.records.units import format_seconds

Basis = Literal["measured", "modelled", "at most"]

NOTHING_TO_NAME = "No finding: nothing that the lab can name would save a tenth of this run."
_PAID_ONCE = "Paid once"


class Marks(NamedTuple):
    """What a finding is about: rows of the spans, and periods of host work or of idleness."""

    commands: NDArray[np.intp]
    starts: NDArray[np.float64]
    ends: NDArray[np.float64]


@dataclass(frozen=True)
class Finding:
    cause: str
    seconds: float  # the saving
    text: str
    fix: dict[str, Any] = field(default_factory=dict)  # keywords to lay over those of the run
    basis: Basis = "modelled"
    low: float | None = None  # the interval of a measured saving
    high: float | None = None
    is_paid_once: bool = False  # it is start-up, which a later run or iteration does not pay
    marks: Marks | None = field(default=None, compare=False, repr=False)

    @property
    def fix_text(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self.fix.items())

    @property
    def _saving(self) -> str:
        seconds = format_seconds(self.seconds)
        if self.is_paid_once:
            return f"{'at most' if self.basis == 'at most' else 'about'} {seconds}"
        if self.basis != "measured":
            return f"saves {'at most' if self.basis == 'at most' else 'about'} {seconds}"
        if self.low is None or self.high is None:
            return f"saves {seconds}, measured"
        return (
            f"saves {seconds}, measured ({format_seconds(self.low)} to {format_seconds(self.high)})"
        )

    def __str__(self) -> str:
        fix = f"\n  Fix: {self.fix_text}" if self.fix else ""
        head = f"{_PAID_ONCE}: " * self.is_paid_once + f"{self.cause}, {self._saving}"
        return f"{head}\n  {self.text}{fix}"

    def _repr_html_(self) -> str:
        fix = f"<br>Fix: <code>{html.escape(self.fix_text)}</code>" if self.fix else ""
        head = f"{_PAID_ONCE}: " * self.is_paid_once + f"<b>{self.cause}</b>, {self._saving}."
        text = html.escape(self.text).replace("\n", "<br>")
        return plain_html(f"{head} {text}{fix}")


class Findings(list[Finding]):
    """Largest saving first, and then start-up. Each is for one fix, so they do not add up.

    caveats: what could not be known or measured well. They are shown before the findings.
    nothing: what is shown if no finding is about every run.
    """

    def __init__(
        self,
        findings: Iterable[Finding] = (),
        caveats: Iterable[str] = (),
        nothing: str = NOTHING_TO_NAME,
    ) -> None:
        super().__init__(sorted(findings, key=lambda each: (each.is_paid_once, -each.seconds)))
        self.caveats, self.nothing = tuple(dict.fromkeys(caveats)), nothing

    @property
    def preface(self) -> list[str]:
        """The sentences that come before the findings."""
        is_empty = all(each.is_paid_once for each in self)
        return [*self.caveats, *([self.nothing] if is_empty and self.nothing else [])]

    def __repr__(self) -> str:
        lines = [str(f) if f.is_paid_once else f"{rank}. {f}" for rank, f in enumerate(self, 1)]
        return "\n".join([*self.preface, *lines])

    def _repr_html_(self) -> str:
        ranked = "".join(f"<li>{each._repr_html_()}</li>" for each in self if not each.is_paid_once)
        preface = "".join(f"<p>{plain_html(html.escape(each))}</p>" for each in self.preface)
        once = "".join(f"<p>{each._repr_html_()}</p>" for each in self if each.is_paid_once)
        return preface + (f"<ol>{ranked}</ol>" if ranked else "") + once


def plain_html(markup: str) -> str:
    """A kernel's name may hold dollar signs, which a notebook would take for mathematics."""
    return f'<span class="tex2jax_ignore mathjax_ignore">{markup}</span>'
