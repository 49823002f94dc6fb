"""Each device's limits, measured."""

from typing import Any

import pandas as pd

from lab.devices import selectors
from lab.devices.discovery import Devices
from lab.devices.guard import Activity
from lab.experiments import limits
from lab.experiments.measuring import LoadWatch
from lab.records import progress
from lab.records.units import format_bytes
from lab.results.display import Caption, Shown

_COLUMNS = {
    "launch": ("launch and wait (µs)", 1e6),
    "launch ahead": ("launch ahead (µs)", 1e6),
    "link": ("link (GB/s)", 1e-9),
    "duplex": ("duplex cost (%)", 100),
    "memory": ("memory (GB/s)", 1e-9),
    "flops": ("float (GFLOP/s)", 1e-9),
}


class Probe(Shown):
    """table: a row for each device. transfers: GB/s by device, path, direction and bytes.

    caveats: why the figures may be too low, if there is a reason.
    """

    def __init__(self, devices: Devices) -> None:
        watch = LoadWatch()
        with Activity():
            rows = [
                (label, *rate[:-1], rate.rate / 1e9)
                for label, device in zip(devices.labels, devices, strict=True)
                for rate in limits.measure(device)
            ]
        self.caveats = tuple(watch.caveats())
        self.transfers = pd.DataFrame(
            rows, columns=["device", "path", "direction", "bytes", "GB/s"]
        )
        self.table = pd.DataFrame(
            [
                {name: d.limits[key] * scale for key, (name, scale) in _COLUMNS.items()}
                for d in devices
            ],
            index=devices.labels,
        )

    def plot(self) -> Any:
        """Transfer rates against size, a panel for each device. Returns the figure."""
        return self._draw(managed=True)

    def figure(self) -> Any:
        return self._draw(managed=False)

    def _draw(self, managed: bool) -> Any:
        from lab.charts.limits import draw_rates

        return draw_rates(self.transfers, self._caption().titles, managed)

    def _caption(self) -> Caption:
        bests = self.transfers.loc[self.transfers.groupby("device", sort=False)["GB/s"].idxmax()]
        headline = "; ".join(
            f"{label}'s best is a {path} {direction} of {format_bytes(size)}, at {rate:.3g} GB/s"
            for label, path, direction, size, rate in bests.itertuples(index=False)
        )
        notes = ["Each transfer is timed from the call to its completion.", *self.caveats]
        return Caption(headline, notes, [self.table.round(1).T.reset_index(names="limit")])

    def __repr__(self) -> str:
        return "\n".join([self.table.round(1).to_string(), *self.caveats])


@progress.shown("probe")
def probe(devices: object = "all") -> Probe:
    """Measure launch latency, transfer rates, memory bandwidth and peak FLOP/s, in a few seconds.

    Later timelines of these devices carry the limits, and their findings quote them.
    """
    return Probe(selectors.devices("all" if devices is None else devices))
