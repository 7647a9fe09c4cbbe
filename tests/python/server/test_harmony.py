"""gpt-oss's format, with the examples of its specification."""

import json
import random

import jsonschema
import pytest
from chat_templates import HARMONY
from llguidance import LLTokenizer
from scripted_model import IDS, reciting, write_model, write_tokenizer
from server_process import Server
from test_fitting import random_history
from test_syntaxes import TOOLS, cut, joined, random_reply

import hysparse
from hysparse.server.conversation import Conversation, Message, Shape, Tool, ToolCall
from hysparse.server.dialect import Dialect
from hysparse.server.enforcement import enforced
from hysparse.server.events import Reasoning, Text
from hysparse.server.grammar import reply_grammar
from hysparse.server.syntax.harmony import HarmonyParser
from hysparse.server.syntax.lark import Lark
from hysparse.text.harmony import MARKERS

THOUGHT = "<|channel|>analysis<|message|>a < b<|end|><|start|>assistant"
CLOCK = ToolCall("clock", {})


def parsed(pieces, tools=TOOLS, **options):
    return joined(HarmonyParser(tools, **options), pieces)


@pytest.fixture
def tokenizer(tmp_path):
    return hysparse.Tokenizer(write_tokenizer(tmp_path, HARMONY))


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (THOUGHT + "<|channel|>final<|message|>It is <4|.<|return|>", [Reasoning("a < b"), Text("It is <4|.")]),
        (THOUGHT * 2 + "<|channel|>final <|constrain|>json<|message|>{}", [Reasoning("a < b\n\na < b"), Text("{}")]),
        (
            '<|channel|>commentary to=functions.edit <|constrain|>json<|message|>{"text": "to=x"}<|call|>',
            [ToolCall("edit", {"text": "to=x"})],
        ),
        (THOUGHT + " to=functions.clock<|channel|>commentary json<|message|>{}", [Reasoning("a < b"), CLOCK]),
        ("<|channel|>analysis to=functions.clock<|message|><|call|>" + THOUGHT, [CLOCK]),
        (
            "<|channel|>commentary<|message|>A plan<|end|><|start|>assistant to=functions.clock<|message|>{}",
            [Text("A plan"), CLOCK],
        ),
        ("<|channel|>analysis to=python code<|message|>print(1)<|call|>", [Text("print(1)")]),
        ("No channel at all.", [Text("No channel at all.")]),
        (THOUGHT + "<|channel|>fin", [Reasoning("a < b")]),
    ],
)
def test_replies_read_the_same_under_any_split(reply, expected):
    generator = random.Random(1)
    for pieces in [[reply], reply, *(cut(reply, generator) for _ in range(10))]:
        assert parsed(pieces) == expected


def test_stop_strings_cut_only_the_answer():
    assert parsed(THOUGHT + "<|channel|>final<|message|>x < y", stop=[" <"]) == [Reasoning("a < b"), Text("x")]


@pytest.mark.parametrize("choice", ["required", "none", "auto"])
def test_whatever_the_grammar_allows_is_what_was_asked_for(tokenizer, choice):
    calls = Dialect(tokenizer).calls
    vocabulary = LLTokenizer(tokenizer.source(), eos_token=IDS["<|return|>"])
    conversation = Conversation([], [enforced(tool, calls) for tool in TOOLS], choice)
    shape = Shape("json", {"enum": [[1]]}) if choice == "auto" else None
    grammar = reply_grammar(Lark({marker: IDS[marker] for marker in MARKERS}), conversation, shape, calls, None, False)
    generator, seen = random.Random(3), set()
    for _ in range(12):
        reply = tokenizer.decode(random_reply(vocabulary, grammar, generator, "<|return|>"), keep_special=True)
        for part in parsed([reply], conversation.tools):
            seen.add(type(part))
            if isinstance(part, ToolCall):
                jsonschema.validate(part.arguments, next(tool for tool in TOOLS if tool.name == part.name).parameters)
            elif isinstance(part, Text) and shape:
                assert part.text == "[1]"
    assert seen - {Reasoning} == {"required": {ToolCall}, "none": {Text}, "auto": {Text, ToolCall}}[choice]


def test_every_history_keeps_its_calls_in_the_models_own_form(tokenizer):
    dialect, generator = Dialect(tokenizer), random.Random(5)
    for _ in range(60):
        messages = random_history(generator)
        text = tokenizer.decode(dialect.encode(Conversation(messages, [Tool("read", "a tool")])), keep_special=True)
        assert text.count("to=functions.read") == sum(len(message.calls) for message in messages), messages
        assert all(message.content in text for message in messages)


def test_the_prompt_has_reasoning_before_a_call_and_an_effort_that_the_model_knows(tokenizer):
    def prompt(**more):
        history = [Message("user", "Go"), Message("assistant", "", "Hm", [CLOCK]), Message("tool", "noon")]
        return tokenizer.decode(Dialect(tokenizer).encode(Conversation(history, TOOLS, **more)), keep_special=True)

    assert "<|channel|>analysis<|message|>Hm<|end|>" in prompt()
    assert "Reasoning: high" in prompt(effort="max")
    assert "Reasoning: low" in prompt(effort="none")
    assert prompt(effort="none").endswith("<|channel|>analysis<|message|><|end|><|start|>assistant")
    assert prompt(reply_start="It is").endswith("assistant<|channel|>final<|message|>It is")


def test_a_client_gets_the_call_and_the_library_only_what_is_said_to_the_user(tmp_path):
    write_model(tmp_path, HARMONY)
    ask = [{"role": "user", "content": "Go"}]
    with Server(tmp_path, "--model", tmp_path, "--memory", "64MB", "--threads", 1) as server:
        reply = server.openai.chat.completions.create(
            model="any",
            messages=ask,
            tools=[{"type": "function", "function": {"name": "weather"}}],
            **reciting("harmony"),
        )
    (call,) = reply.choices[0].message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("weather", {"city": "Oslo"})
    assert (reply.choices[0].message.content, reply.choices[0].message.reasoning_content) == ("I will look.", "Hm.")
    assert reply.choices[0].finish_reason == "tool_calls"
    with hysparse.Engine(tmp_path, memory=64 << 20) as engine:
        assert engine.generate(ask, sampling=hysparse.Sampling(**reciting("harmony"))).text == "I will look."
