"""What a model's chat template accepts, found by trying it, and how to fit any conversation to that."""

import hashlib
import itertools
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import replace

from hysparse.error import Error
from hysparse.server import json_text
from hysparse.server.conversation import Conversation, Message, Tool, ToolCall
from hysparse.server.json_text import Json
from hysparse.server.syntax.detection import call_syntax, reasoning_syntax
from hysparse.server.syntax.json_calls import Hermes
from hysparse.text.calls import with_calls
from hysparse.text.tokenizer import Tokenizer

_TOOLS_PROMPT = """You can call these tools:
<tools>
{tools}
</tools>
Write each call like this:
<tool_call>
{{"name": "the tool's name", "arguments": {{"a parameter": "its value"}}}}
</tool_call>"""


class Dialect:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        user, assistant, system = Message("user", "ask"), Message("assistant", "say"), Message("system", "the rules")
        call = ToolCall("probe", {"key": "value"}, "id")
        calling, result = Message("assistant", calls=[call]), Message("tool", "the result", call_id=call.id)
        tools = [Tool(call.name, "the tool", {"type": "object", "properties": {"key": {"type": "string"}}})]

        with_call = self._try([user, calling, result], tools)
        own_calls = call_syntax(with_call) if "the tool" in with_call and result.content in with_call else None
        self.has_tools = own_calls is not None
        self.calls = own_calls or Hermes()
        self.reasoning = reasoning_syntax(tokenizer.chat_template() or "")
        self._takes_system = system.content in self._try([system, user])
        self._takes_late_system = system.content in self._try([user, assistant, system, user])
        self._takes_repeated_roles = bool(self._try([user, user]))
        self._takes_parallel_calls = bool(self._try([user, replace(calling, calls=[call, call]), result], tools))

    def encode(self, conversation: Conversation) -> "array[int]":
        messages, tools = conversation.messages, conversation.tools
        if not self.has_tools:
            messages, tools = _tools_as_text(messages, tools), []
        if not self._takes_parallel_calls:
            messages = list(_one_call_a_turn(messages))
        messages = [self._in_accepted_role(message, index) for index, message in enumerate(messages)]
        if not self._takes_repeated_roles:
            messages = _alternating(messages)
        variables = conversation.template_variables | _tools_variable(tools)
        prompt = self._tokenizer.encode_chat(_template_messages(messages), **variables)
        return prompt + self._tokenizer.encode(conversation.reply_start, bos=False)

    def _in_accepted_role(self, message: Message, index: int) -> Message:
        """A system message keeps its place, so that the cached history before it still matches."""
        accepted = self._takes_late_system if index else self._takes_system
        return replace(message, role="user") if message.role == "system" and not accepted else message

    def _try(self, messages: list[Message], tools: Sequence[Tool] = ()) -> str:
        try:
            return self._tokenizer.render_chat(_template_messages(messages), **_tools_variable(tools))
        except Error:
            return ""


def _function(tool: Tool) -> Json:
    return {"name": tool.name, "description": tool.description, "parameters": tool.parameters}


def _tools_variable(tools: Sequence[Tool]) -> Json:
    return {"tools": [{"type": "function", "function": _function(tool)} for tool in tools] or None}


def _short_id(call_id: str) -> str:
    """Mistral's templates insist on nine letters or digits."""
    return hashlib.sha256(call_id.encode()).hexdigest()[:9]


def _template_messages(messages: list[Message]) -> list[Json]:
    names = {call.id: call.name for message in messages for call in message.calls}
    entries = []
    for message in messages:
        entry: Json = {"role": message.role, "content": message.content}
        if message.reasoning:
            entry["reasoning_content"] = message.reasoning
        if message.calls:
            entry["tool_calls"] = [
                {"id": _short_id(c.id), "type": "function", "function": {"name": c.name, "arguments": c.arguments}}
                for c in message.calls
            ]
        if message.role == "tool":
            entry |= {"tool_call_id": _short_id(message.call_id), "name": names.get(message.call_id, "unknown")}
        entries.append(entry)
    return entries


def _paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def _tools_as_text(messages: list[Message], tools: list[Tool]) -> list[Message]:
    """For a template that knows no tools: definitions, calls and results in Hermes's syntax."""
    plain = []
    for are_results, group in itertools.groupby(messages, lambda message: message.role == "tool"):
        if are_results:
            plain.append(Message("user", "\n".join(f"<tool_response>\n{m.content}\n</tool_response>" for m in group)))
            continue
        for message in group:
            content = with_calls(message.content, [(call.name, call.arguments) for call in message.calls])
            plain.append(replace(message, content=content, calls=[]))
    if tools:
        system = plain.pop(0).content if plain[0].role == "system" else ""
        described = _TOOLS_PROMPT.format(tools="\n".join(json_text.dumps(_function(tool)) for tool in tools))
        plain.insert(0, Message("system", _paragraphs(system, described)))
    return plain


def _one_call_a_turn(messages: list[Message]) -> Iterator[Message]:
    """Each further call of a turn goes just before its result."""
    later: dict[str, ToolCall] = {}
    for message in messages:
        if message.role == "tool" and message.call_id in later:
            yield Message("assistant", calls=[later.pop(message.call_id)])
        later |= {call.id: call for call in message.calls[1:]}
        yield replace(message, calls=message.calls[:1])


def _alternating(messages: list[Message]) -> list[Message]:
    """Joins each message to the one before, where a template would see one side speak twice."""
    joined: list[Message] = []
    for message in messages:
        roles = (joined[-1].role if joined else None, message.role)
        if roles in (("user", "user"), ("tool", "user"), ("assistant", "assistant")):
            last = joined.pop()
            content = _paragraphs(last.content, message.content)
            joined.append(replace(last, content=content, calls=last.calls + message.calls))
        else:
            joined.append(message)
    return joined
