"""Keeps commands from writing over what is not theirs."""

import contextlib
import hashlib
import signal
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated

import typer

from hysparse.error import Error

Force = Annotated[bool, typer.Option("--force", help="Write over files that hysparse did not make.")]

_SEALS = {".md": "\n<!-- {} -->\n", ".svg": "<!-- {} -->\n"}  # any other file takes the line as a YAML comment


def check_not_input(output: Path | None, inputs: Iterable[Path | None]) -> None:
    for each in inputs:
        given = Path("/dev/stdin") if str(each) == "-" else each
        if output and given and output.is_file() and given.exists() and output.samefile(given):
            raise Error(f"{output} is also an input, so it is not written to: name another file")


def check_output(output: Path, inputs: Iterable[Path | None], force: bool) -> None:
    """A file may be replaced only if it is as an earlier run left it."""
    if output.is_dir() or not output.parent.is_dir():
        raise Error(f"cannot write {output}: name a file, in a folder that exists")
    if force or not output.is_file() or not output.stat().st_size:
        return
    check_not_input(output, inputs)
    data = output.read_bytes()
    length = len(_seal_of(output, b""))
    if data[-length:] != _seal_of(output, data[:-length]):
        raise Error(f"{output} exists, and is not as hysparse wrote it: name another file, or give --force")


def seal(output: Path) -> None:
    """Ends a text or a picture with a checksum, by which `check_output` knows it again."""
    with output.open("a+b") as file:
        file.seek(0)
        file.write(_seal_of(output, file.read()))


def _seal_of(output: Path, data: bytes) -> bytes:
    return _SEALS.get(output.suffix, "# {}\n").format(f"hysparse {hashlib.sha256(data).hexdigest()[:16]}").encode()


@contextlib.contextmanager
def tidy_when_stopped() -> Iterator[None]:
    """Has SIGTERM and a closed terminal unwind the stack, as Ctrl-C does, so that drafts are removed."""
    numbers = [number for number in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(number) == signal.SIG_DFL]
    for number in numbers:
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)
