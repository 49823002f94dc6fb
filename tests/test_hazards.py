"""Which earlier command a new one waits for."""

import numpy as np
import pytest

from lab.engine.ledger import Hazards
from lab.memory.store import Extent, Store
from lab.records.boxes import Box


@pytest.mark.parametrize("count", [3, 9, 40])
def test_a_read_waits_for_the_write_of_its_bytes_however_many_writes_followed(count):
    store, hazards = Store(np.zeros(10 * count, np.uint8), "x", writes=True), Hazards()
    parts = [Extent(store, None, Box(10 * number, 10 * number + 5)) for number in range(count)]
    for part in parts:
        hazards.record("queue", [], [part], is_kernel=False)
    for number, part in enumerate(parts):
        assert hazards.conflicts([part], [], is_kernel=False)["queue"] >= number
