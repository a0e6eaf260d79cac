"""A line of progress for a long fit that is called from Python."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TimeElapsedColumn


@contextmanager
def spinner(title: str, shown: bool | None) -> Iterator[Callable[[str], None]]:
    """Yield a function that sets the line's text. By default it shows on a terminal only."""
    console = Console(stderr=True)
    is_live = console.is_terminal or console.is_jupyter
    columns = SpinnerColumn(), "{task.description}", TimeElapsedColumn()
    with Progress(
        *columns, console=console, transient=True, disable=shown is False or not is_live
    ) as progress:
        task = progress.add_task(title, total=None)

        def show(text: str) -> None:
            progress.update(task, description=f"{title}: {text}")
            if shown and not is_live:
                console.print(f"{title}: {text}", highlight=False)

        yield show
