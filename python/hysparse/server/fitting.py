"""Rewrites a conversation, as little as it must, for a chat template that would refuse or drop a part of it."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from hysparse.server import json_text
from hysparse.server.conversation import Message, Tool, ToolCall
from hysparse.text.calls import with_calls

_TOOLS_PROMPT = """You can call these tools:
<tools>
{tools}
</tools>
Write each call like this:
<tool_call>
{{"name": "the tool's name", "arguments": {{"a parameter": "its value"}}}}
</tool_call>"""
_NO_MESSAGE = "(no message)"


@dataclass(frozen=True)
class Takes:
    """What a template writes out. With none of these, it gets only a user and an assistant who take turns."""

    tools: bool = False
    calls: bool = False
    parallel_calls: bool = False
    text_with_calls: bool = False
    text_before_calls: bool = False  # as a message of its own
    orphan_results: bool = False  # whose call is not just before them
    system: bool = False
    late_system: bool = False
    repeated_roles: bool = False
    assistant_first: bool = False
    empty_replies: bool = False


def fit(messages: list[Message], tools: list[Tool], takes: Takes) -> list[Message]:
    if not takes.empty_replies:
        messages = [each for each in messages if each.role != "assistant" or each.content.strip() or each.calls]
    if not takes.late_system:
        messages = _one_opening(messages)
    if tools and not takes.tools:
        described = _TOOLS_PROMPT.format(tools="\n".join(json_text.dumps(tool.definition()) for tool in tools))
        opening = messages[:1] if messages and messages[0].role == "system" else []
        text = _paragraphs(*(each.content for each in opening), described)
        messages = [Message("system", text), *messages[len(opening) :]]
    if not takes.calls or not takes.orphan_results:
        messages = list(_results_as_text(messages, keep_answers=takes.calls))
    if not takes.calls:
        messages = [replace(each, content=_with_calls(each), calls=[]) if each.calls else each for each in messages]
    if not takes.parallel_calls:
        messages = list(_one_call_a_turn(messages))
    # A system message keeps its place, so that the cached history before it still matches.
    messages = [
        replace(each, role="user") if each.role == "system" and not (takes.late_system if i else takes.system) else each
        for i, each in enumerate(messages)
    ]
    first = next((i for i, each in enumerate(messages) if each.role != "system"), len(messages))
    if not takes.assistant_first and (first == len(messages) or messages[first].role != "user"):
        messages.insert(first, Message("user", _NO_MESSAGE))
    if not takes.repeated_roles:
        messages = _alternating(messages)
    return messages if takes.text_with_calls else list(_text_apart_from_calls(messages, takes.text_before_calls))


def _paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def _with_calls(message: Message) -> str:
    return with_calls(message.content, [(call.name, call.arguments) for call in message.calls])


def _one_opening(messages: list[Message]) -> list[Message]:
    opening = [each.content for each in itertools.takewhile(lambda each: each.role == "system", messages)]
    return [Message("system", _paragraphs(*opening)), *messages[len(opening) :]] if opening else messages


def _results_as_text(messages: list[Message], keep_answers: bool) -> Iterator[Message]:
    """In Hermes's syntax. With `keep_answers`, only results that follow no call."""
    called = False
    for are_results, group in itertools.groupby(messages, lambda message: message.role == "tool"):
        alike = list(group)
        if are_results and not (keep_answers and called):
            yield Message("user", "\n".join(f"<tool_response>\n{each.content}\n</tool_response>" for each in alike))
        else:
            yield from alike
        called = bool(alike[-1].calls)


def _one_call_a_turn(messages: list[Message]) -> Iterator[Message]:
    """Each further call of a turn goes just before its result."""
    later: list[ToolCall] = []
    for message in messages:
        if message.role != "tool":
            yield from (Message("assistant", calls=[call]) for call in later)
            later = message.calls[1:]
        elif answered := next((call for call in later if call.id == message.call_id), None):
            later.remove(answered)
            yield Message("assistant", calls=[answered])
        yield replace(message, calls=message.calls[:1])
    yield from (Message("assistant", calls=[call]) for call in later)


def _alternating(messages: list[Message]) -> list[Message]:
    """Joins each message to the one before, where a template would see one side speak twice."""
    turns: list[list[Message]] = []
    for message in messages:
        roles = (turns[-1][0].role if turns else None, message.role)
        if roles in (("user", "user"), ("tool", "user"), ("assistant", "assistant")):
            turns[-1].append(message)
        else:
            turns.append([message])
    return [
        replace(
            turn[0],
            content=_paragraphs(*(each.content for each in turn)),
            calls=[call for each in turn for call in each.calls],
        )
        for turn in turns
    ]


def _text_apart_from_calls(messages: list[Message], as_message: bool) -> Iterator[Message]:
    """The text becomes a message before the calls, or else a note at the head of what follows them."""
    note = ""
    for message in messages:
        message, note = replace(message, content=_paragraphs(note, message.content)), ""
        if message.calls and message.content:
            if as_message:
                yield replace(message, calls=[])
            else:
                note = f"[Beside this call, the assistant wrote: {message.content}]"
            message = replace(message, content="", reasoning="" if as_message else message.reasoning)
        yield message
    if note:
        yield Message("user", note)
