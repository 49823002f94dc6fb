"""Saving safely, and reading sources in other encodings."""

import json
import resource
import signal
from contextlib import contextmanager

import numpy as np
import pytest
from timelines import span, trace

import lab

SOURCE = "kernel void f(global int *x) {{\n    *x = 1; // {}\n    *x = 2;\n}}\n"


@contextmanager
def full_disk():
    """No file can grow past 512 bytes."""
    handler, limits = (
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN),
        resource.getrlimit(resource.RLIMIT_FSIZE),
    )
    resource.setrlimit(resource.RLIMIT_FSIZE, (512, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def test_a_save_that_fails_leaves_the_earlier_file_whole(tmp_path):
    (path := tmp_path / "t.json").write_text("earlier")
    timeline = lab.recording("naive")
    with pytest.raises(lab.LabError, match="Cannot write"), full_disk():
        timeline.save(path)
    assert path.read_text() == "earlier"
    assert list(tmp_path.iterdir()) == [path]


def test_a_save_keeps_a_link_and_the_files_permissions(tmp_path):
    (real := tmp_path / "real.json").touch(0o600)
    (link := tmp_path / "link.json").symlink_to(real)
    lab.recording("naive").save(link)
    assert link.is_symlink()
    assert (real.stat().st_mode & 0o777, lab.load(real).wall) == (
        0o600,
        lab.recording("naive").wall,
    )


def test_overlapping_spans_get_tracks_of_their_own_which_later_ones_reuse(tmp_path):
    spans = [span(0, "kernel", at + k / 1e4, at + 1) for at in (0, 1) for k in range(3000)]
    lab.Timeline(trace(2, spans, 1)).save(tmp_path / "t.json")
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    tracks = [each["tid"] for each in events if each["ph"] == "X"]
    assert len(set(tracks[:3000])) == 3000
    assert tracks[:3000] == tracks[3000:]


def written_by(kernel):
    lab.run(lab.Job(kernel, 1, [x := np.zeros(1, np.int32)]), devices="cpu")
    return x[0]


@pytest.mark.parametrize(
    ("encoding", "word"),
    [("shift_jis", "表"), ("shift_jis", "可能"), ("big5", "成功"), ("gbk", "錦")],
)
def test_a_comment_that_seems_to_end_in_a_backslash_is_named(tmp_path, encoding, word):
    (tmp_path / "f.h").write_text(SOURCE.format(word), encoding, newline="\r\n")
    (path := tmp_path / "f.cl").write_text('#include "f.h"\n')
    with pytest.raises(lab.LabError, match=r"f\.h is not UTF-8.* line 2 .*encoding='shift_jis'"):
        lab.Kernel.from_file(path)
    assert written_by(lab.Kernel.from_file(path, encoding=encoding)) == 2


@pytest.mark.parametrize(("encoding", "comment"), [("shift_jis", "表\n"), ("latin-1", "café")])
def test_other_comments_need_no_encoding(tmp_path, encoding, comment):
    (path := tmp_path / "f.cl").write_text(SOURCE.format(comment), encoding)
    assert written_by(lab.Kernel.from_file(path)) == 2


def test_an_encoding_may_be_utf_16_and_a_wrong_one_is_named(tmp_path):
    (path := tmp_path / "f.cl").write_text(SOURCE.format("表"), "utf-16")
    assert written_by(lab.Kernel.from_file(path, encoding="utf-16")) == 2
    for wrong in ("ascii", "klingon"):
        with pytest.raises(lab.LabError, match=f"encoding='{wrong}'"):
            lab.Kernel.from_file(path, encoding=wrong)
