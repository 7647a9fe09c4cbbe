"""JSON from clients and from the model: bounded in depth, finite, and valid Unicode."""

import ast
import io
import json
import math
from typing import Any

from pydantic_core import from_json

from hysparse.text.special import well_formed

MAX_DEPTH = 64
MAX_VALUES = 1 << 19  # strings, keys, objects and lists
MAX_NUMBERS = 1 << 21  # unless the context is longer

Json = dict[str, Any]

_DECODER = json.JSONDecoder(strict=False)  # models write line breaks inside strings
_TOO_DEEP = f"nested more than {MAX_DEPTH} levels deep"


def loads(text: str) -> Any:
    """Raises ValueError for all that is not such JSON."""
    text = text.strip()
    value, end = load_at(text, 0)
    if end < len(text):
        raise ValueError("text follows the value")
    return value


def load_at(text: str, start: int) -> tuple[Any, int]:
    """The value that starts here, and where it ends."""
    try:
        value, end = _DECODER.raw_decode(text, start)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    return _checked(value), end


def load_beginning(text: str) -> Any:
    """As much of a value as has been written. Raises ValueError."""
    return _checked(from_json(text, allow_inf_nan=False, allow_partial="trailing-strings"))


def dump_beginning(value: Json) -> str:
    """How `dumps` begins for this object, however its last value goes on and whatever follows that."""
    text = dumps(value).rstrip("]}")
    return text[:-1] if text.endswith('"') else text[: max(map(text.rfind, " [{")) + 1]


def python_literal(text: str) -> Any:
    """A list, a dictionary, True, False or None as Python spells it. Raises ValueError."""
    text = text.strip()
    try:
        if text.startswith(("[", "{")) or text in ("True", "False", "None"):
            return loads(dumps(ast.literal_eval(text)))
    except (SyntaxError, TypeError, MemoryError, RecursionError):
        pass
    raise ValueError("not a literal")


def check_size(body: bytes | bytearray, most_numbers: int) -> None:
    """Counts without parsing, which would hold the interpreter for seconds. Raises ValueError."""
    if len(body) <= MAX_VALUES:
        return
    plain = body.replace(b"\\\\", b"").replace(b'\\"', b"") if b"\\" in body else body
    values = plain.count(b'"') // 2
    outside = b"".join(plain.split(b'"')[::2]) if values <= MAX_VALUES else b""
    if values + outside.count(b"{") + outside.count(b"[") > MAX_VALUES:
        raise ValueError(f"it has more than {MAX_VALUES} strings, objects and lists")
    if outside.count(b",") - values > most_numbers:
        raise ValueError(f"it has more than {most_numbers} numbers")


def dumps_gently(value: Any) -> bytes:
    """Slower than `dumps`, but other threads run in the meantime."""
    text = io.StringIO()
    json.dump(value, text, ensure_ascii=False, separators=(",", ":"))
    return text.getvalue().encode()


def dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _checked(value: Any, depth: int = 1) -> Any:
    """Returns the decoded value with U+FFFD for each lone surrogate."""
    if isinstance(value, str):
        return well_formed(value)
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError("a number is not finite")
    if not isinstance(value, dict | list):
        return value
    if depth > MAX_DEPTH:
        raise ValueError(_TOO_DEEP)
    if isinstance(value, list):
        return [item if type(item) is int else _checked(item, depth + 1) for item in value]  # may be a million ids
    return {_checked(key): _checked(item, depth + 1) for key, item in value.items()}
