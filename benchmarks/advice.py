"""Advice on random plans: does each fix save what `explain` and `advise` say it will?"""

import random
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import cycle, islice
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

import lab
from benchmarks.report import Report
from lab.engine.run import plan_for
from lab.experiments.bench import warm_run
from lab.jobs.scratch import Scratch
from lab.jobs.work import Work, written_in
from lab.workloads import CHAINS, WORKLOADS

Keywords = Mapping[str, Any]

_PLANS = 65  # five for each workload
_ROUNDS, _PATIENCE_SECONDS = 9, 1.0
_QUICK_SECONDS = 0.02  # a shorter run is slowed by the check before it, so it is run twice


class Case(NamedTuple):
    """`seconds` are medians of one race: for "given", "default", and each finding's fix as text."""

    name: str
    plan: Keywords
    run: lab.Run
    explained: list[lab.Finding]
    advised: list[lab.Finding]
    seconds: dict[str, float]


def random_plans(report: Report, devices: str, seed: int) -> None:
    lab.probe(devices)
    score(report, [tried(report, *each) for each in drawn(devices, seed)], devices)


def drawn(devices: str, seed: int) -> Iterator[tuple[str, dict[str, Any]]]:
    draw = random.Random(seed)
    for name in islice(cycle([*WORKLOADS, *CHAINS]), _PLANS):
        yield name, {"devices": devices, **_random_plan(draw, name in CHAINS)}


def tried(report: Report, name: str, plan: dict[str, Any]) -> Case:
    work, _ = _workload(name, plan["devices"])
    advised = lab.advise(work, **plan)
    run = _typical(_race(name, {"given": plan})["given"])
    explained = [each for each in run.explain() if each.fix]
    plans = {each.fix_text: plan | each.fix for each in [*explained, *advised]}
    runs = _race(name, {"given": plan, "default": {"devices": plan["devices"]}, **plans})
    seconds = {key: median(each.wall for each in own) for key, own in runs.items()}
    _tell(report, case := Case(name, plan, run, explained, list(advised), seconds))
    return case


@cache
def _workload(name: str, devices: str) -> tuple[Work, list[np.ndarray]]:
    """With what it must compute, which is what one device does in one launch."""
    work = lab.workload(name)
    known = Scratch(work).work
    lab.run(known, devices=lab.devices(devices)[-1], chunks=1)
    return work, _outputs(known)


def _random_plan(draw: random.Random, is_chain: bool) -> dict[str, Any]:
    plan = {
        "share": round(draw.uniform(0.05, 0.95), 2) if draw.random() < 2 / 3 else None,
        "chunks": draw.choice([None, 2, 4, 8] if is_chain else [None, 1, 2, 4, 16, 64, 256]),
        "transfer": draw.choice([None, None, "copy", "staged", "pinned"]),
        "depth": draw.choice([None, None, 1, 2, 4]),
        "how": draw.choice([None, None, "wait", "roundtrip"]) if is_chain else None,
    }
    return {name: value for name, value in plan.items() if value is not None}


def _race(name: str, plans: Mapping[str, Keywords]) -> dict[str, list[lab.Run]]:
    """Each plan is warm, and has arrays that no other has pinned. Every result is checked."""
    work, wanted = _workload(name, plans["given"]["devices"])
    runs = {key: list[lab.Run]() for key in plans}
    scratches = {key: Scratch(work) for key in plans}
    for key, scratch in scratches.items():
        runs[key].append(warm_run(scratch.work, plan_for(work, plans[key]), scratch.restore))
    shuffled = random.Random(0).sample
    for _ in range(_ROUNDS):
        for key in shuffled(list(plans), len(plans)):
            if len(runs[key]) > 3 and sum(run.wall for run in runs[key]) > _PATIENCE_SECONDS:
                continue
            for _ in range(2 if runs[key][0].wall < _QUICK_SECONDS else 1):
                scratches[key].restore()
                run = lab.run(scratches[key].work, **plans[key])
            runs[key].append(run)
            if not all(map(_agree, _outputs(scratches[key].work), wanted)):
                raise lab.WrongResult(f"{plans[key]} gave a wrong result for {work}.")
    return {key: own[1:] for key, own in runs.items()}


def _agree(got: np.ndarray, wanted: np.ndarray) -> bool:
    """Two devices round differently, which moves a few of mandelbrot's counts a long way."""
    if np.array_equal(got, wanted):
        return True
    close = np.isclose(got, wanted, rtol=1e-3, atol=1e-3 * np.abs(wanted).mean())
    return bool(close.mean() > (0.99 if got.dtype.kind == "i" and got.ndim == 2 else 0.99999))


def _outputs(work: Work) -> list[np.ndarray]:
    return list({id(x): x for x in written_in(work) if isinstance(x, np.ndarray)}.values())


def _typical(runs: Sequence[lab.Run]) -> lab.Run:
    return sorted(runs, key=lambda run: run.wall)[len(runs) // 2]


def _tell(report: Report, case: Case) -> None:
    given, default = (lab.format_seconds(case.seconds[key]) for key in ("given", "default"))
    report.say(f"{case.name} {case.plan}: {given}, against {default} by default")
    for each in [*case.explained, *case.advised]:
        said = str(each).partition("\n")[0]
        saved = lab.format_seconds(case.seconds["given"] - case.seconds[each.fix_text])
        report.say(f"  {said}; saved {saved}: {each.fix_text}")


def score(report: Report, found: Sequence[Case], devices: str) -> None:
    table = pd.DataFrame(
        {
            **{key: getattr(each, key) for key in ("basis", "seconds", "low", "high")},
            "given": case.seconds["given"],
            "explained": case.run.wall,
            "saved": case.seconds["given"] - case.seconds[each.fix_text],
        }
        for case in found
        for each in [*case.explained, *case.advised]
    )
    modelled, bounded, measured = (
        table[table.basis == basis] for basis in ("modelled", "at most", "measured")
    )
    is_close = _is_close(modelled)
    holds = bounded.saved <= bounded.seconds + 0.05 * bounded.given
    slow = [case for case in found if case.seconds["given"] > 1.5 * case.seconds["default"]]
    proposed = table[table.basis != "measured"]

    def target(what: str, measured: float, test: str, limit: float) -> None:
        report.target(f"{devices}: {what}", measured, test, limit)

    target(f"of {len(modelled)} modelled savings, % that are close", 100 * is_close.mean(), "≥", 90)
    target(f"of {len(bounded)} upper bounds, % that hold", 100 * holds.mean(), "≥", 90)
    target(f"of {len(slow)} slow plans, with no fix", sum(not c.explained for c in slow), "≤", 0)
    harmful = (proposed.saved < -0.05 * proposed.given).sum()
    target(f"of {len(proposed)} fixes, 5% slower", harmful, "≤", 0)
    is_inside = measured.saved.between(measured.low, measured.high)
    target(f"of {len(measured)} intervals, % that hold", 100 * is_inside.mean(), "≥", 90)
    ratios = pd.Series(
        case.seconds[case.advised[0].fix_text if case.advised else "given"]
        / case.seconds["default"]
        for case in found
    )
    target("after advise's best fix ÷ default, median", ratios.median(), "≤", 1.1)
    target(f"the same, plans of {len(ratios)} that are over 1.1", (ratios > 1.1).sum(), "≤", 0)
    report.say(f"The worst of those ratios is {ratios.max():.2f}.")
    steadied = modelled.assign(seconds=modelled.seconds * modelled.given / modelled.explained)
    report.say(f"As parts of the run, {_is_close(steadied).mean():.0%} of modelled ones are close.")
    repeatable = _is_close(measured).mean()
    report.say(f"By the model's test, {repeatable:.0%} of advise's own measurements are close.")


def _is_close(table: pd.DataFrame) -> pd.Series:
    return (table.seconds - table.saved).abs() <= np.maximum(0.2 * table.saved, 0.05 * table.given)
