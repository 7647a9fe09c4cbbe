"""Turning users' files into text."""

import codecs
import contextlib
import io
from collections.abc import Iterator
from pathlib import Path

from hysparse.error import Error

_UNDECODABLE = "\udc80"  # a lone surrogate, which no decoder gives
_BINARY = "Give text, not a compressed or binary file; UTF-16 with no byte-order mark needs --encoding utf-16-le"
_OTHER_ENCODING = "Name its encoding, as in --encoding cp1252, or give --encoding replace to read such bytes as U+FFFD"
codecs.register_error("hysparse.mark", lambda error: (_UNDECODABLE, error.end))


def parse_encoding(given: str | None) -> tuple[str | None, bool]:
    """NAME, NAME:replace or replace, as a codec and whether what it cannot decode becomes U+FFFD."""
    name, colon, handling = ("", ":", given) if given == "replace" else (given or "").partition(":")
    with contextlib.suppress(LookupError):
        if handling == "replace" or not colon:
            "".encode(name or "utf-8")
            return codecs.lookup(name).name if name else None, bool(colon)
    raise Error(f"{given!r} is not an encoding, such as cp1252, utf-8:replace or replace")


def read_lines(path: Path, encoding: str | None = None) -> Iterator[str]:
    """Without a byte-order mark, and with Unix line ends. - is standard input."""
    codec, replaces = parse_encoding(encoding)
    with open(0, "rb", closefd=False) if str(path) == "-" else path.open("rb") as stream:
        wide = stream.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        codec = codec or ("utf-16" if wide else "utf-8")
        try:
            for number, line in enumerate(
                io.TextIOWrapper(stream, codec, "replace" if replaces else "hysparse.mark"), 1
            ):
                line = line.removeprefix("\ufeff") if number == 1 else line
                if (column := line.find(_UNDECODABLE)) >= 0:
                    advice = _BINARY if "\0" in line else _OTHER_ENCODING
                    raise Error(f"{path}, line {number}, column {column + 1}: this is not {codec.upper()}. {advice}")
                yield line
        except UnicodeError as error:  # as for UTF-16 with no byte-order mark
            raise Error(f"{path}: {error}") from None


def read_text(path: Path, encoding: str | None = None) -> str:
    return "".join(read_lines(path, encoding))
