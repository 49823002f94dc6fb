"""`python -m benchmarks [SECTION ...]`. docs/benchmarks.md has the method and the figures."""

from pathlib import Path
from time import perf_counter
from typing import Annotated

import typer

import lab
from benchmarks import (
    advice,
    answers,
    chains,
    dashboard,
    first_runs,
    libraries,
    main_job,
    nightly,
    overhead,
    plain,
    repairs,
    replays,
    soak,
    solvers,
    strangers,
    tracing,
    tuning,
    variants,
    workloads,
)
from benchmarks.report import Report
from lab.workloads import WORKLOADS

_UNTUNED = Path(__file__).with_name("untuned.py")
_ONLY_BY_NAME = ("soak-short", "tuning", "libraries", "replays", "report")


def main(
    sections: Annotated[
        list[str] | None, typer.Argument(help="As listed in docs/benchmarks.md.")
    ] = None,
    workload: Annotated[list[str] | None, typer.Option(help="Only these workloads.")] = None,
    device: Annotated[
        str | None,
        typer.Option(help="The devices, for the sections that let you choose."),
    ] = None,
    cases: Annotated[
        Path | None, typer.Option(help="For lives, variants and causes: a Python file of kernels.")
    ] = None,
    seed: Annotated[int, typer.Option(help="Of the random plans of findings.")] = 2,
    cache: Annotated[
        Path | None, typer.Option(help="For tuning: keeps the exhaustive measurement.")
    ] = None,
    record: Annotated[
        Path | None, typer.Option(help="Instead, record the notebooks' timelines in this folder.")
    ] = None,
) -> None:
    """Race the lab against its peers. With no section, run all that suit this machine."""
    report, names = Report(), workload or list(WORKLOADS)
    report.say(repr(lab.devices()))
    if record:
        if any(each.kind == "gpu" for each in lab.devices()):
            main_job.record(report, record)
        if any(each.max_device_events for each in lab.devices()):
            chains.record(record)
        return
    one = "gpu" if any(each.kind == "gpu" for each in lab.devices()) else "cpu"
    known = {
        "add": lambda: main_job.add(report),
        "workloads": lambda: workloads.every_workload(report, names, device),
        "plain": lambda: plain.against_declared(report, workload),
        "reading": lambda: plain.reading(report),
        "tiny": lambda: overhead.tiny(report),
        "chunk": lambda: overhead.one_more_chunk(report),
        "first": lambda: first_runs.first_runs(report),
        "new": lambda: first_runs.new_jobs(report, one),
        "script": lambda: first_runs.script(report, one),
        "lives": lambda: strangers.lives(
            report, strangers.cases_of(cases, workload), one, device or "all", 1 if cases else 3
        ),
        "scaling": lambda: overhead.scaling(report),
        "findings": lambda: advice.random_plans(report, device or "pair", seed),
        "capture": lambda: tracing.tracing(report, device or "all"),
        "layer": lambda: tracing.layer(report, device or "all"),
        "replays": lambda: replays.random_programs(report, device or "pair"),
        "chain-making": lambda: replays.making_a_chain(report),
        "libraries": lambda: libraries.captured_kernels(report, device or "pair", workload),
        "chains": lambda: chains.chains(report, device),
        "solvers": lambda: solvers.solvers(report),
        "redraw": lambda: dashboard.redraw(report),
        "questions": lambda: answers.questions(report, device or "pair", workload),
        "slider": lambda: answers.slider(report, device or "pair"),
        "verdicts": lambda: answers.verdicts(report, device or one),
        "report": lambda: nightly.alarms(report),
        "roofline": lambda: workloads.under_their_roofs(report, names, device or "all"),
        "repairs": lambda: repairs.repairs(report, device or one),
        "sweep-memory": lambda: tuning.sweep_memory(report),
        "tuning": lambda: tuning.against_kernel_tuner(report, device or one, cache),
        "variants": lambda: variants.untuned_kernels(
            report, strangers.cases_of(cases or _UNTUNED, workload), device or one
        ),
        "causes": lambda: variants.causes(
            report, strangers.cases_of(cases or _UNTUNED, workload), device or one
        ),
        "apply": lambda: variants.applying(report, device or "all"),
        "soak": lambda: soak.soak(report, 10_000),
        "soak-short": lambda: soak.soak(report, 1000),
        "million": lambda: tracing.million(report),
    }
    if one != "gpu":
        del known["add"], known["chunk"], known["first"]
    if unknown := set(sections or ()) - set(known):
        raise typer.BadParameter(f"{min(unknown)} is not one of {', '.join(known)}.")
    try:
        for section in sections or [name for name in known if name not in _ONLY_BY_NAME]:
            start = perf_counter()
            known[section]()
            report.say(f"{section} took {perf_counter() - start:.0f} s.")
    finally:
        report.finish()


if __name__ == "__main__":
    typer.run(main)
