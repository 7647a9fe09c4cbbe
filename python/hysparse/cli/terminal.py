"""What the commands share in reading input and showing results."""

import contextlib
import importlib.util
import signal
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from hysparse.cli.outputs import check_output
from hysparse.error import Error


def check_plot(path: Path, inputs: Iterable[Path], force: bool) -> None:
    if path.suffix not in (".png", ".svg") or not path.parent.is_dir():
        raise Error(f"cannot write {path}: a plot is a .png or .svg file in a folder that exists")
    if importlib.util.find_spec("matplotlib") is None:
        raise Error("--plot needs matplotlib: pip install matplotlib")
    check_output(path, inputs, force)


def note(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]], *, numbers: bool = True) -> None:
    from rich.console import Console
    from rich.table import Table

    table = Table(box=None, pad_edge=False, collapse_padding=len(header) > 8)
    for index, name in enumerate(header):
        table.add_column(name, justify="right" if numbers and index else "left", overflow="fold")
    for row in rows:
        table.add_row(*row)
    print(title)
    Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else 160).print(table)


@contextlib.contextmanager
def progress_bar(label: str) -> Iterator[Callable[[int, int], None]]:
    """Gives a function of the work done and the total. Draws only on a terminal, and leaves no trace."""
    if not sys.stderr.isatty():
        yield lambda done, total: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as progress:
        task = progress.add_task(label, total=None)
        yield lambda done, total: progress.update(task, completed=done, total=total or None)


@contextlib.contextmanager
def killed_by_ctrl_c() -> Iterator[None]:
    """For long calls into C++ that leave nothing to tidy up: Python would act on the signal only after them."""
    previous = signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
