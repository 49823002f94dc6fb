"""The `splitlab` command. What loads pandas is imported late, so that `apply` starts at once."""

import glob
import runpy
import shlex
import shutil
import subprocess
import sys
from contextlib import suppress
from importlib.util import find_spec
from io import TextIOWrapper
from pathlib import Path
from textwrap import TextWrapper
from typing import Annotated, Any

import typer

import lab
from lab.capture.journal import SNAPSHOT_LIMIT
from lab.capture.layer.applying import Applier
from lab.capture.layer.running import run_under_layer
from lab.cli import health
from lab.compiler.source import read_source
from lab.devices.discovery import NO_DEVICE
from lab.devices.hints import hints
from lab.engine.run import plan_for
from lab.experiments.bench import Bench
from lab.jobs.work import Work
from lab.records import progress
from lab.records.errors import trying_to
from lab.records.files import NOTEBOOKS, replacing
from lab.records.plan import CHOICES
from lab.records.tuningfolder import read_tuning, refuse_to_overwrite
from lab.results.timeline import load_timeline
from lab.workloads import CHAINS, WORKLOADS

app = typer.Typer(
    help="Run an OpenCL kernel across this machine's devices, and see where the time goes.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)

_NOTEBOOK_FOLDER = Path("splitlab-notebooks")
_COLUMNS = 100

TraceFile = Annotated[Path | None, typer.Option(help="Save the timeline, for Perfetto.")]
PlotFile = Annotated[Path | None, typer.Option(help="Save the Gantt chart: .png, .svg, .pdf.")]
Command = Annotated[
    list[str],
    typer.Argument(
        metavar="PROGRAM [ARGUMENTS]", help="An executable, a Python script, or -m MODULE."
    ),
]
_BEFORE_A_PROGRAM = {"ignore_unknown_options": True, "allow_interspersed_args": False}


def _choice(keyword: str) -> Any:
    return typer.Option(help=f"One of: {', '.join(CHOICES[keyword])}.")


@app.command("devices")
def list_devices(
    selector: Annotated[str | None, typer.Argument(help="Such as pair or cpu/2.")] = None,
) -> None:
    """List the OpenCL devices, try a tiny kernel on each, and say what is amiss."""
    found = lab.devices(selector)
    if not found:
        raise lab.LabError("\n".join([NO_DEVICE, *hints()]))
    print(_wrapped(repr(found)), end="\n\n")
    faults = {each: health.fault_of(each) for each in found.physical}
    for index, device in enumerate(found):
        fault = faults[device.physical]
        print(_wrapped(f"{index}: fails: {fault}") if fault else f"{index}: works")
    print(*map(_wrapped, hints()), sep="\n")
    if all(faults.values()):
        raise lab.LabError("No device works. Update its driver, or install another.")


@app.command("run")
def run_job(
    workload: Annotated[
        str,
        typer.Argument(help=f"A .py file with a `job`, or: {', '.join([*WORKLOADS, *CHAINS])}."),
    ] = "vector_add",
    n: Annotated[str | None, typer.Option("--n", help="Size: 1000000, 1e6, 4M, 4Mi.")] = None,
    devices: Annotated[str, typer.Option(help="Such as cpu, cpu+gpu, cpu/2 or all.")] = "pair",
    policy: Annotated[str | None, _choice("policy")] = None,
    share: Annotated[str | None, typer.Option(help="The first device's, 0.3, or 0.2,0.8.")] = None,
    chunks: Annotated[int | None, typer.Option(help="How many pieces in all.")] = None,
    transfer: Annotated[str | None, _choice("transfer")] = None,
    depth: Annotated[int | None, typer.Option(help="Chunks in flight on each device.")] = None,
    drive: Annotated[str | None, _choice("drive")] = None,
    context: Annotated[str | None, _choice("context")] = None,
    timeout: Annotated[float | None, typer.Option(help="Seconds.")] = None,
    how: Annotated[str | None, _choice("how")] = None,
    batch: Annotated[int | None, typer.Option(help="For --how device.")] = None,
    cold: Annotated[
        bool, typer.Option("--cold", help="Show the first run, not a warm one.")
    ] = False,
    check: Annotated[bool, typer.Option("--check", help="Verify the result too.")] = False,
    compare: Annotated[
        bool, typer.Option("--compare", help="Time each device alone too, and say what is gained.")
    ] = False,
    advise: Annotated[
        bool, typer.Option("--advise", help="Try the fixes too, and time what they save.")
    ] = False,
    trace: TraceFile = None,
    plot: PlotFile = None,
) -> None:
    """Run a job and show its timeline."""
    plan: dict[str, Any] = {
        "devices": devices, "policy": policy, "share": _share(share), "chunks": chunks,
        "transfer": transfer, "depth": depth, "drive": drive, "context": context,
        "timeout": timeout, "how": how, "batch": batch,
    }  # fmt: skip
    # Whatever can be refused is, before gigabytes of data are made.
    lab.Plan.from_keywords(plan).shares(len(lab.devices(devices)))
    _check_folders(trace, plot)
    job = _job(workload, n, devices)

    if cold:
        result = lab.run(job, **plan)
    else:
        with progress.shown("run"):
            progress.tell("building and warming up")
            result = Bench(job).run(plan_for(job, plan))
    _report(result, trace, plot)
    if not cold:
        print("That was a warm run. --cold shows the first, with its set-up and build.")
    if compare:
        print("", lab.compare(job, cold, **plan), "", sep="\n")
    if advise:
        print(lab.advise(job, **plan), end="\n\n")
    if check:
        print(lab.verify(job, **plan))


@app.command(context_settings=_BEFORE_A_PROGRAM)
def capture(
    command: Command,
    jobs: Annotated[
        Path | None, typer.Option(help="Keep the launches as jobs in this folder, for lab.load.")
    ] = None,
    snapshot_limit: Annotated[
        str, typer.Option(help="The most bytes of data to keep for --jobs.")
    ] = lab.format_size(SNAPSHOT_LIMIT),
    kernel: Annotated[
        list[str] | None, typer.Option(help="Keep data for this kernel only. It may be repeated.")
    ] = None,
    apply: Annotated[Path | None, typer.Option(help="Use the variants in this folder.")] = None,
    trace: TraceFile = None,
    plot: PlotFile = None,
) -> None:
    """Run an OpenCL program as it is, show its timeline and findings, and exit as it did."""
    from lab.cli.programs import capture_program
    from lab.records.capturefolder import make_folder

    command, later = _without_own_options(command)
    trace, plot = later.get("--trace", trace), later.get("--plot", plot)
    _check_folders(trace, plot)
    if jobs:
        make_folder(jobs := jobs.expanduser().absolute())
    trace, plot = (path and path.absolute() for path in (trace, plot))  # the program may chdir
    captured = capture_program(command, bool(jobs), snapshot_limit, kernel or None, apply)
    if jobs:
        captured.save(jobs)
    _report(captured.timeline, trace, plot)
    if jobs:
        print(f"{captured.summary}\nThe capture is in {jobs}.")
    raise typer.Exit(captured.status or 0)


@app.command(context_settings=_BEFORE_A_PROGRAM)
def tune(
    command: Command,
    out: Annotated[Path, typer.Option(help="The folder for the variants.")] = Path("tuned"),
    fast_math: Annotated[
        bool, typer.Option("--fast-math", help="Allow changes that cost accuracy.")
    ] = False,
    budget: Annotated[float, typer.Option(help="Seconds for the search.")] = 60,
    rtol: Annotated[float | None, typer.Option(help="The relative error to let pass.")] = None,
) -> None:
    """Make a program's hot kernels faster, check and time it with them, and save the variants."""
    refuse_to_overwrite(out := out.expanduser())
    tuning = lab.tune(lab.Program(command), fast_math=fast_math, budget=budget, rtol=rtol)
    print("", _wrapped(repr(tuning)), "", sep="\n")
    tuning.save(out)
    if tuning.record.variants:
        print(f"The variants and their patch are in {out}. To run the program with them:")
        print(" ", shlex.join(["splitlab", "apply", str(out), *command]))


@app.command(context_settings=_BEFORE_A_PROGRAM)
def apply(
    folder: Annotated[Path, typer.Argument(help="That `splitlab tune` wrote.")], command: Command
) -> None:
    """Run a program as it is, with tuned variants in place of its kernels, and exit as it did."""
    applier = Applier(read_tuning(folder.expanduser(), read_source).variants)
    status = run_under_layer(command[command[:1] == ["--"] :], None, applier)
    applier.report()
    raise typer.Exit(status)


def _without_own_options(command: list[str]) -> tuple[list[str], dict[str, Path]]:
    """--trace and --plot may also follow the program, unless -- comes before them."""
    words, rest, own = iter(command), list[str](), {}
    for word in words:
        option, equals, value = word.partition("=")
        if word == "--":
            rest += words
        elif option not in ("--trace", "--plot"):
            rest.append(word)
        elif value := value if equals else next(words, ""):
            own[option] = Path(value)
        else:
            raise lab.LabError(f"{option} needs a file's name.")
    return rest, own


@app.command()
def explain(
    file: Annotated[Path, typer.Argument(help="A trace, or a capture's folder.")],
    plot: PlotFile = None,
) -> None:
    """Show a saved trace's timeline and findings."""
    from lab.records.capturefolder import is_capture
    from lab.results.capture import load_capture

    _check_folders(plot)
    _report(load_capture(file).timeline if is_capture(file) else load_timeline(file), None, plot)


@app.command()
def probe(selector: Annotated[str, typer.Argument(help="Such as gpu or all.")] = "all") -> None:
    """Measure each device's launch latency, link, memory bandwidth and peak FLOP/s."""
    print(lab.probe(selector))


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def report(
    context: typer.Context,
    notebook: Annotated[Path, typer.Argument(help="A notebook, or the name of one of the lab's.")],
    out: Annotated[Path, typer.Option(help="The folder for all that it makes.")] = Path("report"),
    baseline: Annotated[Path | None, typer.Option(help="An earlier report's folder.")] = None,
    tolerance: Annotated[float, typer.Option(help="The slowdown to let pass.")] = 0.05,
    kernel: Annotated[str | None, typer.Option(help="The Jupyter kernel to run it with.")] = None,
) -> None:
    """Run a notebook for each combination of `-p NAME VALUE,VALUE`, and fail on a bad result."""
    grid, words = {}, context.args
    if len(words) % 3 or any(flag not in ("-p", "--parameter") for flag in words[::3]):
        raise lab.LabError(f"Cannot read {' '.join(words)!r}. Write, for instance, -p n 1Mi,16Mi.")
    for name, values in zip(words[1::3], words[2::3], strict=True):
        grid[name] = list(dict.fromkeys(_typed(value.strip()) for value in values.split(",")))
    notebook, out = notebook.expanduser(), out.expanduser()
    if not notebook.exists():
        notebook = next(NOTEBOOKS.glob(f"{glob.escape(notebook.name)}*"), notebook)
    try:
        from lab.reports.notebooks import Notebook
        from lab.reports.report import report as make_report
    except ModuleNotFoundError as error:
        raise lab.LabError(
            f"This needs {error.name}: pip install 'splitlab[notebooks]'."
        ) from error

    verdict = make_report(
        Notebook(notebook.resolve(), kernel),
        grid,
        out.resolve(),
        baseline and baseline.expanduser(),
        tolerance,
    )
    for row in verdict.rows:
        print(row.line)
    print(f"\nThe report is {out / 'index.html'}.")
    if not verdict.passes:
        raise lab.LabError(" ".join(verdict.sentences))
    print(*verdict.sentences)


@app.command("open", context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def open_notebooks(
    context: typer.Context,
    folder: Annotated[Path, typer.Argument(help="Where the copies go.")] = _NOTEBOOK_FOLDER,
) -> None:
    """Copy the notebooks, never over yours, and open the first in JupyterLab, with any flags."""
    flags = context.args
    if str(folder).startswith("-"):
        folder, flags = _NOTEBOOK_FOLDER, [str(folder), *flags]
    with trying_to("copy the notebooks to", folder):
        folder.mkdir(parents=True, exist_ok=True)
        for notebook in sorted(NOTEBOOKS.glob("*.ipynb")):
            if not (folder / notebook.name).exists():
                shutil.copyfile(notebook, folder / notebook.name)
    if not find_spec("jupyterlab"):
        raise lab.LabError(
            f"They are in {folder}. To open them: pip install 'splitlab[notebooks]'."
        )
    if not any("default_url" in flag for flag in flags):
        flags = [f"--LabApp.default_url=/lab/tree/{min(NOTEBOOKS.glob('*.ipynb')).name}", *flags]
    raise typer.Exit(subprocess.call([sys.executable, "-m", "jupyterlab", str(folder), *flags]))


def _wrapped(text: str) -> str:
    """Paths and commands stay whole, so that they can be copied."""
    wrapper = TextWrapper(
        _COLUMNS, subsequent_indent="   ", break_long_words=False, break_on_hyphens=False
    )
    return "\n".join(map(wrapper.fill, text.splitlines()))


def _typed(word: str) -> object:
    """A number if it is one, as papermill's own -p has it."""
    for kind in (int, float):
        with suppress(ValueError):
            return kind(word)
    return {"True": True, "False": False, "None": None}.get(word, word)


def _check_folders(*paths: Path | None) -> None:
    for path in filter(None, paths):
        if not path.parent.is_dir():
            raise lab.LabError(f"Cannot write {path}: there is no folder {path.parent}.")


def _report(timeline: lab.Timeline, trace: Path | None, plot: Path | None) -> None:
    print(timeline, timeline.explain(), sep="\n\n", end="\n\n")
    if trace:
        timeline.save(trace)
    if plot:
        from lab.charts.canvas import drawn_for

        try:
            with (
                drawn_for(900),
                replacing(plot if plot.suffix else plot.with_suffix(".png")) as draft,
            ):
                timeline.figure().savefig(draft, dpi=144)
        except ValueError as error:
            raise lab.LabError(f"Cannot write {plot}: {error}") from error


def _job(workload: str, n: str | None, devices: str) -> Work:
    if not workload.lower().endswith(".py"):
        return lab.workload(workload, n, devices)
    path = Path(workload)
    if not path.is_file():
        raise lab.LabError(f"There is no file {path}.")
    sys.path.insert(0, str(path.parent))  # its neighbours, as for `python job.py`
    job = runpy.run_path(workload).get("job")
    if callable(job):
        job = job(lab.parse_size(n)) if n else job()
    elif n:
        raise lab.LabError(f"--n needs {path} to define a function, `def job(n=...)`.")
    if not isinstance(job, lab.Job | lab.Chain | list):
        raise lab.LabError(
            f"{path} must define `job`: a job, chain or list, or a function for one."
        )
    return job


def _share(text: str | None) -> float | list[float] | None:
    if text is None:
        return None
    try:
        parts = [float(part) for part in text.split(",")]
    except ValueError:
        raise lab.LabError(f"--share {text} is not a fraction like 0.3, or like 0.2,0.8.") from None
    return parts if len(parts) > 1 else parts[0]


def main() -> None:
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # for µs in an ASCII locale
    try:
        app(prog_name="splitlab")
    except lab.LabError as error:
        sys.exit(f"splitlab: {error}")
