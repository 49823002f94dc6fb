"""The `%%lab` cell magic. `import lab` in IPython registers it, as does `%load_ext lab`."""

import ast
from contextlib import suppress
from itertools import groupby
from time import perf_counter
from typing import Any

from lab.capture.session import mark, profile_new_queues
from lab.records.errors import LabError
from lab.results.capture import capture_cell


def load_ipython_extension(shell: Any) -> None:
    def lab(line: str, cell: str) -> object:
        """Capture the cell's OpenCL calls, and show the timeline and its findings.

        `%%lab name` also keeps the timeline in that variable. `%%lab name --jobs` keeps the whole
        capture, whose launches `name.job(...)` makes jobs of.
        """
        from IPython.display import display

        words = line.split()
        jobs, name = "--jobs" in words, " ".join(each for each in words if each != "--jobs")
        if (name or jobs) and not name.isidentifier():
            raise LabError(
                f"Write %%lab, %%lab name or %%lab name --jobs, and not %%lab {line.strip()}."
            )
        parts, last = _compiled(shell, cell)
        with capture_cell(jobs) as captured:
            for statements, are_imports in parts:
                start = perf_counter()
                exec(statements, shell.user_global_ns, shell.user_ns)
                if are_imports:
                    mark("imports", start, "setup")
            value = eval(last, shell.user_global_ns, shell.user_ns)
        if name:
            shell.user_ns[name] = captured if jobs else captured.timeline
        display(captured.timeline, captured.timeline.explain())
        return None if shell.displayhook.semicolon_at_end_of_expression(cell) else value

    def lab_profiling(line: str) -> None:
        """`%lab_profiling off` leaves new queues as they are asked for. It starts as `on`."""
        if line.strip() not in ("on", "off"):
            raise LabError(f"%lab_profiling takes on or off, not {line.strip()!r}.")
        profile_new_queues(line.strip() == "on")

    shell.register_magic_function(lab, "cell", "lab")
    shell.register_magic_function(lab_profiling, "line", "lab_profiling")
    with suppress(LabError):  # inside a capture, which profiles them itself
        profile_new_queues(True)


def _compiled(shell: Any, cell: str) -> tuple[list[tuple[Any, bool]], Any]:
    """A cell's statements, in runs that are imports or not, and its closing expression."""
    blank_lines = len(cell) - len(cell.lstrip("\n"))  # which IPython drops
    code = "\n" * (1 + blank_lines) + shell.transform_cell(cell)  # and one for the magic's own
    file = shell.compile.cache(code, _cell_number(shell))
    tree = shell.compile.ast_parse(code, file)
    has_value = tree.body and isinstance(tree.body[-1], ast.Expr)
    last = ast.Expression(tree.body.pop().value) if has_value else "None"
    runs = groupby(tree.body, lambda each: isinstance(each, ast.Import | ast.ImportFrom))
    parts = [(shell.compile(ast.Module([*own], []), file, "exec"), key) for key, own in runs]
    return parts, shell.compile(last, file, "eval")


def _cell_number(shell: Any) -> int:
    return len(shell.history_manager.input_hist_raw) - 1
