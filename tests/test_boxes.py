"""Sets of bytes that are changed and asked about by spans and rectangles, against plain sets."""

from hypothesis import given
from hypothesis import strategies as st

from lab.memory.ranges import Ranges
from lab.records.boxes import clipped, rectangle, size_of, spans_of

BOXES = st.builds(
    rectangle, st.integers(0, 99), st.integers(1, 12), st.sampled_from([7, 10]), st.integers(1, 20)
)


def listed(*boxes):
    return sorted(byte for box in boxes for span in spans_of(*box) for byte in range(*span))


@given(st.lists(st.tuples(st.booleans(), BOXES), max_size=6), BOXES)
def test_ranges_hold_what_a_set_would(changes, asked):
    ranges, plain = Ranges(), set()
    for adds, box in changes:
        (ranges.add if adds else ranges.remove)(*box)
        (plain.update if adds else plain.difference_update)(listed(box))
    for box in asked, (0, 400):
        assert listed(*ranges.within(*box)) == [byte for byte in listed(box) if byte in plain]
        assert listed(*ranges.gaps(*box)) == [byte for byte in listed(box) if byte not in plain]


@given(BOXES, st.integers(0, 300), st.integers(0, 300))
def test_a_clipped_box_keeps_the_bytes_between_the_limits(box, low, high):
    assert listed(*clipped(low, high, *box)) == [byte for byte in listed(box) if low <= byte < high]
    assert size_of(*box) == len(listed(box))
