"""How a result shows itself."""

from abc import ABC, abstractmethod
from base64 import b64encode
from collections.abc import Sequence
from html import escape
from typing import Any, NamedTuple

_MOST_OPEN_ROWS = 8  # a longer table is folded


class Caption(NamedTuple):
    """The words that go with a chart. The notes come before it, and the details after it."""

    headline: str
    notes: Sequence[str]
    details: Sequence[Any] = ()  # sentences, and DataFrames of text

    @property
    def titles(self) -> tuple[str, str]:
        """A title and a subtitle, for a picture that must stand alone."""
        return self.headline, " · ".join(note.removesuffix(".") for note in self.notes)


class Shown(ABC):
    """Text in a terminal. In a notebook, a chart with its words as text around it."""

    @abstractmethod
    def figure(self) -> Any:
        """The result's picture, as a matplotlib Figure that pyplot does not keep alive."""

    def _caption(self) -> Caption | None:
        """It takes the place of the figure's title. Without one, the title stays in the picture."""
        return None

    def _repr_png_(self) -> tuple[bytes, dict[str, int]]:
        from lab.charts.canvas import to_png

        return to_png(self.figure())

    def _repr_mimebundle_(self, **_: Any) -> tuple[dict[str, str], dict[str, Any]]:
        """The picture with its title is for a host that shows no HTML, such as a PDF."""
        from lab.charts.canvas import to_pngs

        caption = self._caption()
        pngs, size = to_pngs(self.figure(), [True, False] if caption else [True])
        html = as_html(pngs[-1], size["width"], caption)
        return {"text/html": html, "image/png": b64encode(pngs[0]).decode()}, {"image/png": size}


def as_html(png: bytes, width: int, caption: Caption | None) -> str:
    """Its styles are inline, since an untrusted notebook loses any others."""
    headline, notes, details = caption or Caption("", ())
    parts = [
        f'<p style="margin: 0"><b>{escape(headline)}</b></p>' * bool(headline),
        *(f'<p style="margin: 0">{escape(note)}</p>' for note in notes),
        f'<img src="data:image/png;base64,{b64encode(png).decode()}" width="{width}" '
        f'alt="{escape(headline or "A chart")}" style="max-width: 100%; margin: 6px 0">',
        *map(_detail, details),
    ]
    # MathJax would take the dollar signs in a name for mathematics.
    classes = "lab-result tex2jax_ignore mathjax_ignore"
    return f'<div class="{classes}" style="overflow-wrap: anywhere">{"".join(parts)}</div>'


def _detail(detail: Any) -> str:
    if isinstance(detail, str):
        return f'<p style="margin: 4px 0; white-space: pre-wrap">{escape(detail)}</p>'
    if detail.empty:
        return ""
    table = detail.to_html(index=False, border=0, na_rep="–")
    html = f'<div style="overflow-x: auto; white-space: nowrap">{table}</div>'
    if len(detail) > _MOST_OPEN_ROWS:
        return f"<details><summary>A table of {len(detail)} rows</summary>{html}</details>"
    return html
