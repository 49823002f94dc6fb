"""Charts can be read in a narrow notebook, and a result's words are text."""

from base64 import b64decode
from html import escape
from io import BytesIO
from itertools import combinations

import pandas as pd
import pytest
from charts import NAME, PLOTS, RESULTS, grid, listed, sweep_of
from matplotlib import image, pyplot
from matplotlib.text import Text

from lab.charts.canvas import drawn_for
from lab.charts.trend import draw_trend
from lab.results.display import Shown

NARROWEST_PIXELS = 360  # about the width of an output in JupyterLab, in a window of 800


def trend():
    names = [f"{NAME} {'and a long name ' * 6}{n}" for n in range(7)]
    reports = [f"2026-01-{day:02}\n0123abc" for day in range(1, 31)]
    return draw_trend(pd.DataFrame(1.0, reports, names).cumsum(), names)


FIGURES = {name: lambda make=make: make().figure() for name, make in RESULTS.items()}
FIGURES |= {name: lambda plot=plot: plot().figure for name, plot in PLOTS.items()}
FIGURES |= {"trend": trend}


@pytest.fixture
def drawn(monkeypatch):
    """Returns the texts that a figure really draws, each with its box."""
    boxes, draw = {}, Text.draw

    def watched(text, renderer):
        if text.get_visible() and text.get_text():
            boxes[text] = text.get_window_extent(renderer)
        draw(text, renderer)

    def texts(figure):
        figure.draw_without_rendering()
        return boxes

    monkeypatch.setattr(Text, "draw", watched)
    yield texts
    pyplot.close("all")


@pytest.mark.parametrize(
    ("name", "pixels"), [*((name, None) for name in FIGURES), ("effects", 360), ("diff", 900)]
)
def test_no_text_is_tiny_or_cut_off_or_covered(name, pixels, drawn):
    with drawn_for(pixels):
        figure = FIGURES[name]()
    boxes = drawn(figure)
    pixels_a_point = (pixels or NARROWEST_PIXELS) / figure.get_figwidth() / 72
    assert min(text.get_size() for text in boxes) * pixels_a_point >= 9
    assert not [t for t, box in boxes.items() if figure.bbox.count_contains(box.corners()) < 4]
    pairs = combinations(boxes, 2)
    assert not [(a, b) for a, b in pairs if boxes[a].padded(-0.5).overlaps(boxes[b].padded(-0.5))]


def test_the_legend_of_a_list_of_points_has_its_winner(drawn):
    assert "local_size=(32, 4)" in [text.get_text() for text in drawn(listed().figure())]


@pytest.mark.parametrize("slowest", [2, 50])
def test_one_stalled_run_does_not_flatten_a_sweeps_medians(slowest):
    sweep = sweep_of([{"share": 0}, {"share": 1}], [1, slowest])
    sweep.points[0].samples[-1] = 10_000
    ax = sweep.plot()
    pyplot.close("all")
    assert slowest < ax.get_ylim()[1] < 3 * slowest
    assert len(ax.get_yticks()) > 3


def test_the_effects_chart_labels_the_best_value_and_every_category():
    sweep = grid(chunks=range(40), transfer=list("abcdefghij"))
    best = sweep.points[173]
    best.samples = [1e-4] * 3
    labels = {label.get_text() for label in sweep.plot_effects().get_yticklabels()}
    pyplot.close("all")
    assert {str(best.labels["chunks"]), *"abcdefghij"} <= labels


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("kernels", ["The run took 3 s", f"a note on {NAME}", "a_kernel_with_quite_a_long_name"]),
        ("comparison", ["Together is 1.6× faster", "Recorded 20", "wall time", "335 ms"]),
        ("diff", ["From 196 ms to 21.9 ms", "Recorded 20", "-118 ms"]),
        ("probe", ["gpu's best is a pinned download", "The machine was busy.", "12.3"]),
        ("failing", ["1 of 2 points failed", f"x=2 gave a wrong answer: {NAME} is 1 off."]),
    ],
)
def test_a_results_words_are_text_beside_its_chart(name, words):
    html = RESULTS[name]()._repr_mimebundle_()[0]["text/html"]
    assert not [each for each in words if escape(each) not in html]
    assert NAME not in html
    assert "mathjax_ignore" in html


@pytest.mark.parametrize("name", ["recording", "diff"])
def test_only_the_picture_that_stands_alone_has_the_title(name, drawn):
    result = RESULTS[name]()
    bundle, _ = result._repr_mimebundle_()
    pngs = bundle["image/png"], bundle["text/html"].split("base64,")[1].split('"')[0]
    whole, bare = (len(image.imread(BytesIO(b64decode(png)))) for png in pngs)
    figure = result.figure()
    cut = bare / whole * figure.bbox.height
    boxes = {t: box for t, box in drawn(figure).items() if t.figure is figure and box.y1 > cut}
    notes, title = sorted(boxes, key=lambda text: boxes[text].y0)
    assert boxes[notes].y0 >= cut
    assert "Recorded 20" in notes.get_text()
    assert title.get_text().replace("\n", " ") == repr(result).splitlines()[0]


def test_a_result_with_only_a_figure_keeps_its_title_in_the_picture():
    class Plain(Shown):
        def figure(self):
            return listed().figure()

    bundle, _ = Plain()._repr_mimebundle_()
    assert bundle["image/png"] in bundle["text/html"]


def test_a_figure_of_the_users_keeps_its_layout():
    figure, ax = pyplot.subplots()
    before = *figure.get_size_inches(), ax.get_position().bounds
    listed().plot(ax=ax)
    pyplot.close(figure)
    assert (*figure.get_size_inches(), ax.get_position().bounds) == before
