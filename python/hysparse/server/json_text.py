"""JSON from clients and from the model: bounded in depth, finite, and valid Unicode."""

import json
import math
from typing import Any

MAX_DEPTH = 64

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


def dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _checked(value: Any, depth: int = 1) -> Any:
    """Returns the decoded value with U+FFFD for each lone surrogate."""
    if isinstance(value, str):
        return value if value.isascii() else value.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError("a number is not finite")
    if not isinstance(value, dict | list):
        return value
    if depth > MAX_DEPTH:
        raise ValueError(_TOO_DEEP)
    if isinstance(value, list):
        return [item if type(item) is int else _checked(item, depth + 1) for item in value]  # may be a million ids
    return {_checked(key): _checked(item, depth + 1) for key, item in value.items()}
