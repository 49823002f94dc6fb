"""The `%%lab` cell magic. `import lab` in IPython registers it, as does `%load_ext lab`."""

from typing import Any

from lab.records.errors import LabError
from lab.results.capture import capture


def register(shell: Any) -> None:
    def lab(line: str, cell: str) -> None:
        """Capture the cell's pyopencl calls, and show the timeline and its findings.

        `%%lab name` also keeps the timeline in that variable.
        """
        from IPython.display import display

        name = line.strip()
        if name and not name.isidentifier():
            raise LabError(f"%%lab takes a variable's name for the timeline, not {name!r}.")
        code = shell.transform_cell(cell)
        compiled = shell.compile(code, shell.compile.cache(code), "exec")
        with capture("The cell") as captured:
            exec(compiled, shell.user_global_ns, shell.user_ns)
        if name:
            shell.user_ns[name] = captured.timeline
        display(captured.timeline, captured.timeline.explain())

    shell.register_magic_function(lab, "cell", "lab")
