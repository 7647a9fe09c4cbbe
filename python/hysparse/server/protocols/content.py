"""The content of a message, in the forms that clients send, as text."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import PlainValidator

from hysparse.server import json_text
from hysparse.server.conversation import Message, Role, ToolCall
from hysparse.server.json_text import Json

_THINKING = ("thinking", "reasoning")
_OPAQUE = ("redacted_thinking", "encrypted_content")


@dataclass(frozen=True)
class Parts:
    text: str = ""
    reasoning: str = ""
    unreadable: str = ""  # the type of a part for which the text has only a note

    def message(self, role: Role, calls: Sequence[ToolCall] = ()) -> Message:
        return Message(role, self.text, self.reasoning, [*calls], unreadable=self.unreadable)


def read_content(content: Any) -> Parts:
    if isinstance(content, str):
        return Parts(content)
    if isinstance(content, dict):
        return _read_part(content) if "type" in content else Parts(json_text.dumps(content))
    if not isinstance(content, list):
        raise ValueError("must be text, or a list of parts")
    parts = [_read_part(part) if isinstance(part, dict) else read_content(part) for part in content]
    return Parts(
        "\n".join(part.text for part in parts if part.text),
        "".join(part.reasoning for part in parts),
        next((part.unreadable for part in parts if part.unreadable), ""),
    )


def _read_part(part: Json) -> Parts:
    kind, source = str(part.get("type", "text"))[:40], part.get("source")
    if kind in _OPAQUE:
        return Parts()
    if kind in _THINKING:
        return Parts(reasoning=read_content(part.get(kind) or part.get("text") or "").text)
    if isinstance(text := part.get("text", part.get("refusal")), str):
        return Parts(text)
    if kind == "document" and isinstance(source, dict) and source.get("type") in ("text", "content"):
        return read_content(source.get("data") or source.get("content") or "")
    if kind == "search_result":
        return read_content([str(part.get("title", "")), part.get("content") or ""])
    if kind == "tool_reference":
        return Parts(f"[The tool {part.get('tool_name')} can now be called.]")
    return Parts(f"[A part of type {kind} is left out: this model reads only text.]", unreadable=kind)


def read_arguments(arguments: Any) -> Json:
    """Of an earlier call. A reply may have been cut off in them, and the history must still be readable."""
    try:
        value = json_text.loads(arguments.strip() or "{}") if isinstance(arguments, str) else arguments
    except ValueError:
        value = arguments
    return value if isinstance(value, dict) else {} if value is None else {"unparsed_arguments": value}


Content = Annotated[Parts, PlainValidator(read_content)]
Arguments = Annotated[Json, PlainValidator(read_arguments)]
