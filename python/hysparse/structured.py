"""Tools and response schemas for the library, by the server's own rules."""

import contextlib
import functools
from array import array
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from hysparse.error import Error
from hysparse.options import Sampling
from hysparse.server import json_text
from hysparse.server.conversation import Conversation, Settings, Shape, ToolCall
from hysparse.server.errors import ApiError
from hysparse.server.events import Reasoning, Text
from hysparse.server.protocols.chat_request import ChatRequest
from hysparse.server.protocols.fields import validate
from hysparse.server.protocols.writer import new_id
from hysparse.server.reader import Reader, Readers
from hysparse.stream import Output, Stream
from hysparse.text.template import thinking_variables


@contextlib.contextmanager
def _as_library_errors() -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        raise Error(str(error), "context_length" if error.code else "invalid_argument") from None


def encode_conversation(
    readers: Readers, request: Mapping[str, Any], think: bool | None, limit: int
) -> "tuple[array[int], Conversation]":
    """`request` has the `messages`, `tools` and `tool_choice` of a chat completion."""
    with _as_library_errors():
        conversation = validate(ChatRequest, request).conversation()
        conversation.template_variables |= thinking_variables(think)
        return readers.dialect.encode(conversation, limit), conversation


def make_reader(
    readers: Readers, prompt: Sequence[int], conversation: Conversation | None, schema: Any, stop: list[str]
) -> Reader:
    """`schema` is a JSON schema, a pydantic model, or None."""
    schema = schema.model_json_schema() if hasattr(schema, "model_json_schema") else schema
    if schema is not None and not isinstance(schema, dict):
        raise Error("response_schema must be a JSON schema, as a dict, or a pydantic model")
    settings = Settings(Sampling(), stop=stop, shape=None if schema is None else Shape("json", schema))
    with _as_library_errors():
        return readers.make(prompt, settings, conversation)


def attach(reader: Reader, stream: Stream) -> None:
    reader.begin(stream)
    stream.refine = functools.partial(_split, reader)


def _split(reader: Reader, stream: Stream, output: Output) -> None:
    parts = reader.take(stream, output)
    output.text = "".join(part.text for part in parts if isinstance(part, Text))
    output.reasoning = "".join(part.text for part in parts if isinstance(part, Reasoning))
    output.stop_string = reader.parser.stop_string
    for call in (part for part in parts if isinstance(part, ToolCall)):
        function = {"name": call.name, "arguments": json_text.dumps(call.arguments)}
        output.tool_calls.append({"id": new_id("call_"), "type": "function", "function": function})
