"""Sets of bytes that are changed and asked about by spans and rectangles, against plain sets."""

from hypothesis import given
from hypothesis import strategies as st

from lab.records.boxes import Box, Ranges

BOXES = st.builds(
    Box.of_rows,
    st.integers(0, 99),
    st.integers(1, 12),
    st.sampled_from([7, 10]),
    st.integers(1, 20),
)


def listed(*boxes):
    return sorted(byte for box in boxes for row in box.spans() for byte in range(*row[:2]))


@given(st.lists(st.tuples(st.booleans(), BOXES), max_size=6), BOXES)
def test_ranges_hold_what_a_set_would(changes, asked):
    ranges, plain = Ranges(), set()
    for adds, box in changes:
        ranges = ranges.plus(box) if adds else ranges.minus(box)
        (plain.update if adds else plain.difference_update)(listed(box))
    for box in asked, Box(0, 400):
        assert listed(*ranges.within(box)) == [byte for byte in listed(box) if byte in plain]
        assert listed(*ranges.gaps(box)) == [byte for byte in listed(box) if byte not in plain]


@given(st.lists(BOXES, max_size=6))
def test_ranges_made_at_once_are_the_union_of_their_boxes(boxes):
    assert listed(*Ranges.of(boxes).within(Box(0, 400))) == sorted(set(listed(*boxes)))


@given(BOXES, st.integers(0, 300), st.integers(0, 300))
def test_a_clipped_box_keeps_the_bytes_between_the_limits(box, low, high):
    assert listed(*box.clipped(low, high)) == [byte for byte in listed(box) if low <= byte < high]
    assert box.size == len(listed(box))
