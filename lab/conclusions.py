"""The notebooks' conclusions, in Markdown. Each takes its words from the verdicts it is given.

A sentence that names a cause or denies a gain comes from `Speedup.remark`, which gives none when
the verdict is unknown.
"""

from collections.abc import Mapping, Sequence
from itertools import takewhile
from textwrap import dedent

import pandas as pd

from lab.analysis.verdict import Speedup
from lab.records.units import counted, format_seconds, joined


class Conclusion(str):
    __slots__ = ()

    def _repr_markdown_(self) -> str:
        return str(self)

    def __repr__(self) -> str:
        return str(self)


def _said(text: str) -> Conclusion:
    return Conclusion("\n".join(line.rstrip() for line in dedent(text).strip().splitlines()))


def _code(text: object) -> str:
    """A user's name or message, which must not be taken for Markdown."""
    return f"`{' '.join(str(text).replace('`', ' ').split())}`"


def puzzle(premise: Speedup, alone: float) -> Conclusion:
    """premise: the naive split against the best device alone, which took `alone` seconds."""
    it_is = "That is the puzzle."
    remark = premise.remark(faster="So this machine shows no puzzle.", same=it_is, slower=it_is)
    return _said(f"""
        In that chart each device alone copied its data too, which flatters the split. Left to
        choose how, the best device takes {format_seconds(alone)} by itself. Against that, the same
        runs of the naive split are **{premise}**. {remark}""")


def repairs(
    seconds: Mapping[str, float], gains: Mapping[str, Speedup], against_alone: Mapping[str, Speedup]
) -> Conclusion:
    rows = [
        f"| {name} | {format_seconds(own)} | {gains.get(name, '')} | {against_alone[name]} |"
        for name, own in seconds.items()
    ]
    head = "| step | wall time | against the step before | against the best device alone |"
    return Conclusion("\n".join([head, "|---|---|---|---|", *rows]))


def two_devices(
    premise: Speedup,
    outcome: Speedup,
    gains: Mapping[str, Speedup],
    *,
    moving: float,
    efficiency: float | None,
    compute: Speedup,
    start_up: tuple[float, float],
) -> Conclusion:
    """moving: the part of the naive run that a device spent on copies.
    efficiency: of the repaired run, if it used several devices.
    start_up: the seconds before a cold run's first command, and those of that whole run.
    """
    copying, overlap, balance = gains.values()
    memory = "The repaired run used one device, so it cannot show what two would share."
    if efficiency is not None:
        shared = "An add does little but move the host's memory, which both devices use."
        memory = (
            f"The repaired add reached {efficiency:.0%} of the devices' summed speeds. "
            + outcome.remark(faster=shared, same=shared, slower=shared) * (efficiency < 0.85)
        )
    return _said(f"""
        In wall time, the naive split is **{premise.than("the best device alone")}** here.
        Repaired, it is **{outcome.than("that device")}**. This is what each step showed.

        1. **Copying.** A device spent {moving:.0%} of the naive run on moving data. Without
           needless copies the run was **{copying}**.
           {copying.remark(same="So copies are cheap at this size.")}
        2. **Taking turns.** In chunks, whose copies and kernels can overlap, the run was
           **{overlap}**. {overlap.remark(same="So there was little copying left to hide.")}
        3. **Uneven shares.** With shares that `auto` measured, the run was **{balance}**.
           {balance.remark(same="So equal shares were about right.")}
        4. **Shared memory.** {memory}
           For the n-body step, `auto` was **{compute.than("the best device alone")}**.
        5. **Start-up.** In a cold run, {format_seconds(start_up[0])} of
           {format_seconds(start_up[1])} passed before a device was given its first command.""")


def your_kernel(
    name: str, failure: str, accesses: pd.DataFrame, moved: float, arrays: float, together: Speedup
) -> Conclusion:
    """failure: why it does not verify, if it does not. `moved` and `arrays` are bytes."""
    if failure:
        return Conclusion(f"{_code(name)} **fails verification**: {_code(failure)}")
    whole = [_code(each) for each, moves in accesses.moves.items() if moves.startswith("whole")]
    return _said(f"""
        {_code(name)} gives the right answer when it is split. It moved **{moved / 1e6:.3g} MB** for
        arrays of {arrays / 1e6:.3g} MB.
        {f"Each device needed all of {joined(whole)}." if whole else "No array went whole."}
        In wall time, and with no needless copies, an equal split was
        **{together.than("the best device alone")}**.""")


def declaring(gain: Speedup, before: float, after: float) -> Conclusion:
    """`before` and `after` are the bytes that moved."""
    return _said(f"""
        The declared scatter moved {after / 1e6:.3g} MB in place of {before / 1e6:.3g}. In wall time
        it was **{gain}**.
        {gain.remark(same="So at this size, and on these devices, declaring gains nothing.")}""")


def schedules(
    against_best: Mapping[str, Mapping[str, Speedup | str]], used: Mapping[str, Sequence[str]]
) -> Conclusion:
    """By work and policy: how it did against the lowest median, or why it was not timed.

    used: by work, the devices that `auto` gave any of it.
    """
    lines = []
    for work, policies in against_best.items():
        best, *others = policies
        lines.append(f"- **{work.capitalize()} work.** `{best}` had the lowest median wall time.")
        if len(used[work]) == 1:
            lines.append(f"  `auto` gave all of that work to {used[work][0]}.")
        for name in others:
            own = policies[name]
            told = f"failed: {_code(own)}" if isinstance(own, str) else f"was {own.than('that')}."
            lines.append(f"  - {_code(name)} {told}")
    return Conclusion("\n".join(lines))


def machine(limits: pd.DataFrame, rate: float) -> Conclusion:
    """rate: the GB/s at which a job uploaded to the last of the devices."""
    lines = [
        f"- **{label}** peaks at {flops:,.1f} GFLOP/s. A launch with its wait costs as much as "
        f"{flops * launch / 1000:,.1f} million operations, and a byte from the host as much as "
        f"{flops / link:,.1f}."
        for label, flops, launch, link in limits[
            ["float (GFLOP/s)", "launch and wait (µs)", "link (GB/s)"]
        ].itertuples()
    ]
    link = limits["link (GB/s)"].iloc[-1]
    told = (
        f"The triad uploaded at {rate:.1f} GB/s, which is **{rate / link:.0%}** of the {link:.1f} "
        "that the probe reached with its best path and size."
    )
    return Conclusion("\n".join([*lines, "", told]))


def your_program(
    repaired: Speedup,
    hot: str,
    share: float,
    second_device: Speedup,
    kernels: Speedup,
    whole: Speedup | None,
) -> Conclusion:
    """kernels, whole: the gains from the variants, in the kernels' time and in a whole run's."""
    outweighed = "Its start-up outweighs its kernels at this size." * kernels.is_faster
    applied = "It was not run with variants."
    if whole:
        applied = (
            f"With them, the program's whole run was **{whole}**. {whole.remark(same=outweighed)}"
        )
    return _said(f"""
        - Without its round trips, the first program was **{repaired}** in wall time.
        - In the library's call, {_code(hot)} takes **{share:.0%}** of the kernels' time. With all
          the devices to choose from, the whole call was
          **{second_device.than("on the best alone")}**.
        - With the variants that `lab.tune` kept, that kernel's own time was **{kernels}**.
          {applied}""")


def where_the_data_is(
    first: float, second: float, seems_right: bool, is_caught: bool
) -> Conclusion:
    return _said(f"""
        The data is wherever it was last written, until something asks for it elsewhere. After the
        host changed a quarter, the next run uploaded **{first:.0%}** of the array, and the one
        after it **{second:.0%}**.

        Judged by its output alone, the broken kernel **{"passed" if seems_right else "failed"}**.
        `verify` {"caught it" if is_caught else "**did not catch it**"}.""")


def chains(*, no_trips: Speedup, no_waits: Speedup, fused: Speedup, solver: Speedup) -> Conclusion:
    surprise = "That is a surprise, since it passes over memory only once."
    return _said(f"""
        All of these compare wall times, as the charts above do.

        - Enqueued ahead, the FFT was **{no_trips.than("with round trips")}**.
          {no_trips.remark(same="So its data is too small for the copies to matter here.")}
        - It was **{no_waits.than("with a wait after each step")}**.
          {no_waits.remark(same="So its kernels are long enough to hide what a wait costs.")}
        - One fused kernel was **{fused.than("three")}**.
          {fused.remark(same=surprise, slower=surprise)}
        - With all the devices for `auto` to choose from, the solver was
          **{solver.than("on the best alone")}**.""")


def device_enqueue(
    parents: int, batch: int, ahead: Speedup, on_device: Speedup | None
) -> Conclusion:
    """ahead: enqueueing ahead against waiting. on_device: against that, if the device can."""
    speed = "This device has no device-side enqueue."
    if on_device:
        no_gain = "So it is no way to gain speed here, and the host's way works anywhere."
        speed = f"Device-side enqueue was **{on_device.than('that')}**. "
        speed += on_device.remark(same=no_gain, slower=no_gain)
    return _said(f"""
        One parent may hold only 1,024 events. The {"run" if on_device else "recorded run"} kept
        within that by using {counted(parents, "parent")}, with at most **{batch:,}** enqueues each.

        In wall time, enqueueing ahead from the host was **{ahead.than("waiting at each step")}**.
        {speed}""")


def most_at_once(alone: pd.DataFrame, together: pd.DataFrame) -> float:
    """How many copies made progress at once, by the spans of a run on one and on all of them.

    Kernels that overlap but take turns on the hardware each take that much longer.
    """
    one, many = (spans[spans.kind == "kernel"] for spans in (alone, together))
    overlap = max(((many.start <= at) & (at < many.end)).sum() for at in many.start)
    slowdown = (many.end - many.start).median() / (one.end - one.start).median()
    return float(overlap / max(slowdown, 1))


def replicas(against_one: Mapping[int, Speedup], at_once: float, compute_units: int) -> Conclusion:
    """against_one: by the number of copies, their throughput against that of one copy."""
    gain = against_one[most := max(against_one)]
    count = min(max(round(gain.ratio), round(at_once), 1), most)
    if count == most:
        faster = f"**Yes.** This device runs all {most} copies at once."
        if round(gain.ratio) < most:
            faster += " The gain is less than that, since they do not all start and end together."
    else:
        faster = f"**No.** This device runs about **{count}** of them at once."
        if count >= compute_units:
            faster += f" It has {counted(compute_units, 'compute unit')}, so the rest take turns."
    serial = "**No.** This device runs only **one** copy at a time."
    return _said(f"""
        In wall time, {most} copies were **{gain.than("one")}**.
        {gain.remark(faster=faster, same=serial, slower=serial)}""")


def paying_size(best_share: str, gains: Mapping[str, Speedup]) -> Conclusion:
    """gains: of an equal split over the best device alone, by size from the smallest up."""
    paying = list(takewhile(lambda size: gains[size].is_faster, reversed([*gains])))
    odd = [size for size, gain in gains.items() if gain.is_faster and size not in paying]
    verdict = f"Two devices pay from **{paying[-1]}** elements on." if paying else ""
    if odd:
        verdict += f" They paid at {joined(odd)}, but not clearly at every larger size."
    (smallest, *_), (*_, largest) = gains, gains
    return _said(f"""
        - **The share.** {best_share}.
        - **The size.** {verdict.strip() or "Two devices were not shown to pay at any size tried."}
          Against the best one alone, an equal split of the triad is {gains[smallest]} at
          {smallest}. At {largest} it is {gains[largest]}.""")


def slow_kernel(
    *,
    transpose: Speedup,
    changes: str,
    by_lab: Speedup,
    by_hand: Speedup,
    fractions: Sequence[float],
) -> Conclusion:
    """changes: those that `lab.tune` made to the transpose. fractions: of the product's roof."""
    told = (
        f"is **{transpose}** with {_code(changes)}"
        if changes
        else "had no variant shown to be faster"
    )
    return _said(f"""
        All of these compare the kernels' own times.

        - **The transpose** {told}.
        - **The product**, as `lab.tune` left it, is **{by_lab.than("the naive one")}**. The best
          point of our own grid of tiles is **{by_hand.than("the naive one")}**. That point reaches
          {fractions[1]:.0%} of its roof, and the naive one {fractions[0]:.0%}.""")
