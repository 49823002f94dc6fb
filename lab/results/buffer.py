"""Arrays that stay on the devices."""

import html

from lab.memory.buffer import Resident
from lab.results.timeline import Timeline


class Buffer(Resident):
    """Keeps an array on the devices across runs, and goes wherever an array goes.

    It takes a copy of `x`. After that `x` changes only at `get()`, in `with buf.host()`, and at
    `close()`, the end of a `with`, or collection. `wipe` zeroes the devices' copies on release.
    """

    @property
    def timeline(self) -> Timeline:
        """The timeline of this buffer's own transfers so far."""
        return Timeline(self._trace())

    def _repr_html_(self) -> str:
        title = repr(self).partition("\n")[0]
        table = "" if self.store.is_closed else self.holders.to_html(index=False)
        return f"<p>{html.escape(title)}</p>{table}"
