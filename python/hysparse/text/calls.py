"""Tool calls as text in Hermes's syntax, for chat templates that would leave them out."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from hysparse.error import Error


def with_calls(content: str, calls: Iterable[tuple[str, Any]]) -> str:
    """An assistant's text, and then each call, given as its name and arguments."""
    objects = (json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False) for name, arguments in calls)
    return "\n".join(filter(None, [content, *(f"<tool_call>\n{each}\n</tool_call>" for each in objects)]))


def calls_in_content(message: Mapping[str, Any]) -> Mapping[str, Any]:
    """Takes and gives a message in the form that templates take."""
    if not isinstance(message, Mapping) or not message.get("tool_calls"):
        return message
    try:
        functions = [call.get("function", call) for call in message["tool_calls"]]
        calls = [(each["name"], each.get("arguments") or {}) for each in functions]
        return {**message, "content": with_calls(message.get("content") or "", calls)}
    except (AttributeError, KeyError, TypeError, ValueError):
        raise Error("a message with tool calls needs text as its content, and a name and JSON for each call") from None


def with_parsed_arguments(call: Any) -> Any:
    """Templates take a call's arguments as an object. Text that is not JSON stays as it is."""
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("arguments"), str):
        return call
    try:
        parsed = {**function, "arguments": json.loads(function["arguments"] or "{}")}
    except ValueError:
        return call
    return parsed if function is call else {**call, "function": parsed}
