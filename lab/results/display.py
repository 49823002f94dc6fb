"""How a result shows itself."""

from abc import ABC, abstractmethod
from typing import Any


class Shown(ABC):
    """Text in a terminal, a chart in a notebook."""

    @abstractmethod
    def figure(self) -> Any:
        """The result's picture, as a matplotlib Figure that pyplot does not keep alive."""

    def _repr_png_(self) -> tuple[bytes, dict[str, int]]:
        from lab.charts.canvas import to_png

        return to_png(self.figure())
