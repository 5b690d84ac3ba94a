"""Progress bars, which show only on a terminal."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from rich import progress
from rich.console import Console

from gradwire._transport.messages import Progress
from gradwire.cli.output import printable


@contextmanager
def _bar(label: str, *columns: progress.ProgressColumn) -> Iterator[Progress]:
    console = Console(stderr=True)
    columns = (progress.TextColumn("{task.description}", markup=False), progress.BarColumn(), *columns)
    with progress.Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(printable(label), total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total or None)


def transfer(label: str) -> AbstractContextManager[Progress]:
    """Gives the SDK's `progress` callback."""
    speed = progress.TransferSpeedColumn()
    left = progress.TimeRemainingColumn()
    return _bar(label, progress.DownloadColumn(binary_units=True), speed, left)


def counting(label: str) -> AbstractContextManager[Progress]:
    return _bar(label, progress.MofNCompleteColumn())
