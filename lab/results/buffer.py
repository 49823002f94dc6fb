"""Arrays that stay on the devices."""

import html
from typing import TYPE_CHECKING

from lab.devices.discovery import Devices
from lab.devices.events import Recording
from lab.memory.buffer import Resident
from lab.records.trace import NO_CHUNK
from lab.results.timeline import Timeline

if TYPE_CHECKING:
    import pandas as pd


class Buffer(Resident):
    """Keeps an array on the devices across runs, and goes wherever an array goes.

    It takes a copy of `x`. After that the two are brought together only at `get()`, in
    `with buf.host()`, and at `close()`, the end of a `with`, or collection. `wipe` zeroes the
    devices' copies on release.
    """

    @property
    def holders(self) -> "pd.DataFrame":
        """Who has the current data, a row for each range of the array's rows."""
        import pandas as pd

        return pd.DataFrame(self._holders(), columns=["start", "end", "current on"])

    @property
    def timeline(self) -> Timeline:
        """The timeline of this buffer's own transfers so far."""
        from lab.devices.tables import trace_of

        recording, transfers = Recording(), list(self._transfers)
        recording.title = "The buffer"
        recording.origin = min((command.before for _, command in transfers), default=self._origin)
        recording.prepared = recording.origin
        recording.devices = Devices(dict.fromkeys(device for device, _ in transfers))
        log = recording.side_log()
        for device, command in transfers:
            label = command.label._replace(device=recording.devices.index(device), queue=0)
            log.timed.append(command._replace(label=label, number=-1, chunk=NO_CHUNK))
        return Timeline(trace_of(recording, None))

    def _repr_html_(self) -> str:
        title = repr(self).partition("\n")[0]
        table = "" if self.store.is_closed else self.holders.to_html(index=False)
        return f"<p>{html.escape(title)}</p>{table}"
