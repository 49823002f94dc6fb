"""What `explain` returns."""

import html
from dataclasses import dataclass, field
from typing import Any

from lab.records.units import format_seconds

_NOTHING = "No finding: nothing that the lab can name would save a tenth of this run."


@dataclass(frozen=True)
class Finding:
    cause: str
    seconds: float  # the predicted saving
    text: str
    fix: dict[str, Any] = field(default_factory=dict)  # keywords to lay over those of the run

    @property
    def fix_text(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self.fix.items())

    def __str__(self) -> str:
        fix = f"\n  Fix: {self.fix_text}" if self.fix else ""
        return f"{self.cause}, saves about {format_seconds(self.seconds)}\n  {self.text}{fix}"

    def _repr_html_(self) -> str:
        fix = f"<br>Fix: <code>{html.escape(self.fix_text)}</code>" if self.fix else ""
        head = f"<b>{self.cause}</b>, saves about {format_seconds(self.seconds)}."
        text = f"{head} {html.escape(self.text)}{fix}"
        return f'<span class="tex2jax_ignore mathjax_ignore">{text}</span>'


class Findings(list[Finding]):
    """Largest saving first. The savings are of one change each, and do not add up."""

    def __repr__(self) -> str:
        return "\n".join(f"{rank}. {each}" for rank, each in enumerate(self, 1)) or _NOTHING

    def _repr_html_(self) -> str:
        items = "".join(f"<li>{each._repr_html_()}</li>" for each in self)
        return f"<ol>{items}</ol>" if self else f"<p>{_NOTHING}</p>"
