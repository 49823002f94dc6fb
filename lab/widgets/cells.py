"""What a view hears of the notebook's cells."""

from collections.abc import Callable
from typing import Any

from IPython import get_ipython


def follow_cells(replaced: Callable[[], None], any_ran: Callable[[], None]) -> None:
    """Call `replaced` before the present cell is run again, and `any_ran` after each other cell."""
    shell: Any = get_ipython()
    if not (hasattr(shell, "get_parent") and (request := shell.get_parent())):
        return
    cell, source = request["metadata"].get("cellId"), request["content"].get("code")

    def is_own(info: Any) -> bool:
        return bool(info.cell_id == cell if cell else info.raw_cell == source)

    def before(info: Any) -> None:
        if is_own(info):
            shell.events.unregister("pre_run_cell", before)
            shell.events.unregister("post_run_cell", after)
            replaced()

    def after(result: Any) -> None:
        if not (result and is_own(result.info)):
            any_ran()

    shell.events.register("pre_run_cell", before)
    shell.events.register("post_run_cell", after)
