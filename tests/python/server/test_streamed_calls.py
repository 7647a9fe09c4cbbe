"""A call's arguments arrive as they are written."""

import json

import pytest
from scripted_model import reciting
from server_process import ask
from test_syntaxes import CALLS, TOOLS, dialect_of, family  # noqa: F401

from hysparse.server import json_text
from hysparse.server.conversation import Conversation, Message, ToolCall
from hysparse.server.protocols.writer import OpenCall
from hysparse.server.reply_parser import ReplyParser
from hysparse.server.syntax.harmony import HarmonyParser

ARGUMENTS = {"city": "Llanfairpwllgwyngyll", "days": 120}
SCHEMA = {"type": "object"}
# A mask makes each token an output of its own.
FIELDS = {**reciting("long call"), "min_tokens": 1}


def pieces_of(parser, reply):
    """For each call, what a client is sent if the reply comes letter by letter."""
    calls, open_call = [], OpenCall()
    for index, letter in enumerate(reply):
        for event in filter(None, [*parser.feed(letter, last=index == len(reply) - 1), parser.draft()]):
            if hasattr(event, "arguments"):
                begins, text = open_call.add(event)
                calls += [[]] * begins
                calls[-1] = [*calls[-1], *filter(None, [text])]
    return calls


@pytest.mark.parametrize("call", [*CALLS, ToolCall("edit", {"count": 7, "text": "<b>\n</parameter> <|x 😀" * 9})])
def test_every_syntax_streams_exactly_the_calls_arguments(tmp_path, family, call):  # noqa: F811
    tokenizer, dialect = dialect_of(tmp_path, family)
    prompt = dialect.encode(Conversation([Message("user", "Go"), Message("assistant", calls=[call])]))
    reply = tokenizer.decode(prompt, keep_special=True).split("<|assistant|>")[1].removesuffix("<|end|>")
    (pieces,) = pieces_of(ReplyParser(dialect.reasoning, dialect.calls, TOOLS), reply)
    assert json.loads("".join(pieces)) == call.arguments
    assert len(pieces) > len(call.arguments.get("text", "")) // 20


def test_harmony_streams_and_a_long_call_is_read_only_a_few_times(monkeypatch):
    read, load = [], json_text.load_beginning
    monkeypatch.setattr(json_text, "load_beginning", lambda text: read.append(len(text)) or load(text))
    arguments = json.dumps({"text": "word " * 8000})
    (pieces,) = pieces_of(
        HarmonyParser(TOOLS), f"<|channel|>commentary to=functions.edit<|message|>{arguments}<|call|>"
    )
    assert "".join(pieces) == arguments and len(pieces) > 100
    assert sum(read) < 150 * len(arguments)


def test_a_harmony_call_streams_after_a_longer_one_that_was_no_call():
    broken = f"<|channel|>commentary to=functions.edit<|message|>{'no JSON ' * 50}<|end|><|start|>assistant"
    arguments = json.dumps({"text": "word " * 10})
    reply = f"{broken}<|channel|>commentary to=functions.edit<|message|>{arguments}<|call|>"
    (pieces,) = pieces_of(HarmonyParser(TOOLS), reply)
    assert "".join(pieces) == arguments and len(pieces) > 10


def chat_pieces(server, **fields):
    tools = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]
    chunks = list(server.chat(ask("Hi"), tools=tools, stream=True, extra_body=FIELDS, **fields))
    calls = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or []]
    assert [(call.index, call.function.name) for call in calls] == [(0, "weather")] + [(0, None)] * (len(calls) - 1)
    return [call.function.arguments for call in calls], chunks[-1].choices[0].finish_reason


def test_chat(scripted):
    pieces, reason = chat_pieces(scripted)
    assert (json.loads("".join(pieces)), reason) == (ARGUMENTS, "tool_calls") and len(pieces) > 3


def test_a_call_that_is_cut_off_is_no_valid_json(scripted):
    pieces, reason = chat_pieces(scripted, max_tokens=5)
    assert ("".join(pieces), reason) == ('{"city": "Llanfairpwllgwyngyll", "days": ', "length")


def test_messages(scripted):
    tools = [{"name": "weather", "input_schema": SCHEMA}]
    with scripted.anthropic.messages.stream(
        model="any", messages=ask("Hi"), max_tokens=20, tools=tools, extra_body=FIELDS
    ) as stream:
        assert sum(event.type == "input_json" for event in stream) > 3
        assert [block.input for block in stream.get_final_message().content] == [ARGUMENTS]


@pytest.mark.parametrize(("limit", "status"), [(20, "completed"), (5, "incomplete")])
def test_responses(scripted, limit, status):
    tools = [{"type": "function", "name": "weather", "parameters": SCHEMA}]
    fields = {"model": "any", "input": "Hi", "tools": tools, "max_output_tokens": limit, "extra_body": FIELDS}
    with scripted.openai.responses.stream(**fields) as stream:
        events = list(stream)
    deltas = [event.delta for event in events if event.type == "response.function_call_arguments.delta"]
    call = events[-1].response.output[0]
    assert (call.status, call.arguments) == (status, "".join(deltas)) and len(deltas) > 2
