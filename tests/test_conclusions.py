"""Each notebook's conclusion, for all four outcomes of its verdicts."""

import re

import pandas as pd
import pytest

import lab
from lab import conclusions
from lab.analysis.verdict import Speedup

STEADY = [1.0, 1.001, 1.002, 1.003, 1.004, 1.005]
VERDICTS = {
    "faster": lab.speedup(STEADY, [each / 2 for each in STEADY]),
    "slower": lab.speedup(STEADY, [each * 2 for each in STEADY]),
    "same": lab.speedup(STEADY, STEADY),
    "unknown": lab.speedup(STEADY, [0.2, 0.3, 0.5, 0.6, 2, 3]),
}
ACCESSES = pd.DataFrame({"moves": ["whole", "in slices"]}, index=["table", "x"])
STEPS = ("stop copying", "overlap", "balance")
# For each: how to make it of one verdict, and words that only some outcomes may have.
CONCLUSIONS = {
    "puzzle": (
        lambda v: conclusions.puzzle(v, 0.01),
        {"shows no puzzle": ["faster"], "That is the puzzle": ["same", "slower"]},
    ),
    "repairs": (lambda v: conclusions.repairs({"a": 1, "b": 2}, {"b": v}, {"a": v, "b": v}), {}),
    "two devices": (
        lambda v: conclusions.two_devices(
            v, v, dict.fromkeys(STEPS, v), moving=0.5, efficiency=0.6, compute=v, start_up=(1, 2)
        ),
        {
            "copies are cheap": ["same"],
            "equal shares were about right": ["same"],
            "which both devices use": ["faster", "same", "slower"],
        },
    ),
    "your kernel": (lambda v: conclusions.your_kernel("k", "", ACCESSES, 2e6, 1e6, v), {}),
    "declaring": (lambda v: conclusions.declaring(v, 2e6, 1e6), {"gains nothing": ["same"]}),
    "schedules": (
        lambda v: conclusions.schedules({"even": {"auto": v, "mine": v}}, {"even": ["gpu"]}),
        {"all of that work to gpu": [*VERDICTS]},
    ),
    "your program": (
        lambda v: conclusions.your_program(v, "k", 0.5, v, VERDICTS["faster"], v),
        {"start-up outweighs": ["same"]},
    ),
    "chains": (
        lambda v: conclusions.chains(no_trips=v, no_waits=v, fused=v, solver=v),
        {"too small for the copies": ["same"], "a surprise": ["same", "slower"]},
    ),
    "device enqueue": (
        lambda v: conclusions.device_enqueue(1, 100, v, v),
        {"no way to gain speed": ["same", "slower"], "1 parent,": [*VERDICTS]},
    ),
    "replicas": (
        lambda v: conclusions.replicas({1: VERDICTS["same"], 10: v}, 1.0, compute_units=2),
        {"runs about **2** of them at once": ["faster"], "only **one** copy": ["same", "slower"]},
    ),
    "paying size": (
        lambda v: conclusions.paying_size("0.5 is best", {"1k": VERDICTS["slower"], "1M": v}),
        {"pay from **1M**": ["faster"], "not shown to pay": ["same", "slower", "unknown"]},
    ),
    "slow kernel": (
        lambda v: conclusions.slow_kernel(
            transpose=v, changes="a change", by_lab=v, by_hand=v, fractions=(0.1, 0.2)
        ),
        {},
    ),
}


@pytest.mark.parametrize("outcome", VERDICTS)
@pytest.mark.parametrize("name", CONCLUSIONS)
def test_a_conclusion_says_no_more_than_its_verdict(name, outcome):
    verdict, (make, claims) = VERDICTS[outcome], CONCLUSIONS[name]
    assert getattr(verdict, f"is_{outcome}")
    text = " ".join(make(verdict)._repr_markdown_().split())
    assert re.match(r"the same|.*?(faster|slower)", str(verdict))[0] in text
    assert {claim for claim in claims if claim in text} == {
        c for c in claims if outcome in claims[c]
    }
    assert outcome != "unknown" or not re.search(
        r"\b(So|since|because|Yes|No)\b[ .]", text.replace("No array", "")
    )


@pytest.mark.parametrize(
    ("ratios", "words"),
    [
        ((0.96, 0.92, 0.99), "not known to be over 5% slower than it"),
        ((1.04, 1.01, 1.08), "not known to be over 5% faster than it"),
        ((1.04, 0.99, 1.08), "not known to be faster or slower than it"),
    ],
)
def test_an_unknown_verdict_doubts_only_what_its_interval_leaves_open(ratios, words):
    assert Speedup(*ratios, runs=9).than("it").startswith(words)


def test_a_kernel_that_fails_gets_no_times_and_its_message_stays_text():
    text = conclusions.your_kernel("k", "x[0] is `1`,\n# <b>", ACCESSES, 1, 1, VERDICTS["faster"])
    assert text == "`k` **fails verification**: `x[0] is 1 , # <b>`"


@pytest.mark.parametrize(("rate", "words"), [(12, "120%"), (3, "30%")])
def test_the_machine_s_conclusion_quotes_the_probe(rate, words):
    limits = {"float (GFLOP/s)": [50.0], "launch and wait (µs)": [20.0], "link (GB/s)": [10.0]}
    text = conclusions.machine(pd.DataFrame(limits, index=["cpu"]), rate)
    assert all(each in text for each in (words, "10.0 that the probe reached", "1.0 million"))


@pytest.mark.parametrize(
    ("starts", "seconds", "at_once"),
    [([0, 0.1, 0.2, 0.3], 1, 4), ([0, 0, 0, 0], 2, 2), ([0, 1, 2, 3], 1, 1)],
    ids=["begun one by one", "taking turns on two cores", "one after another"],
)
def test_copies_run_at_once_if_they_overlap_and_are_no_slower_for_it(starts, seconds, at_once):
    alone = pd.DataFrame({"kind": "kernel", "start": [0, 1], "end": [1, 2]})
    together = pd.DataFrame({"kind": "kernel", "start": starts}).eval(f"end = start + {seconds}")
    assert conclusions.most_at_once(alone, together) == pytest.approx(at_once)


def test_copies_that_only_start_late_are_not_said_to_take_turns():
    text = conclusions.replicas({10: VERDICTS["faster"]}, 9.9, compute_units=132)
    assert "runs all 10 copies at once. The gain is less" in text
