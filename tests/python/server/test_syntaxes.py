"""Each syntax, against what its template writes and against the jsonschema library."""

import itertools
import random

import jsonschema
import pytest
from chat_templates import MARKERS, TEMPLATES
from llguidance import LLTokenizer
from scripted_model import IDS, write_tokenizer

from hysparse import Tokenizer
from hysparse.server.conversation import Conversation, Message, Shape, Tool, ToolCall
from hysparse.server.dialect import Dialect
from hysparse.server.enforcement import enforced
from hysparse.server.events import Reasoning, Text
from hysparse.server.grammar import Constraint, reply_grammar
from hysparse.server.reply_parser import ReplyParser
from hysparse.server.syntax.lark import Lark

PARAMETERS = {
    "type": "object",
    "$defs": {"point": {"type": "object", "properties": {"x": {"type": "integer"}}, "additionalProperties": False}},
    "properties": {
        "all": {"type": "boolean"},
        "text": {"type": "string", "description": "anything"},
        "count": {"type": "integer", "minimum": 1, "maximum": 9},
        "unit": {"type": "string", "enum": ["C", "12"]},
        "code": {"type": "string", "pattern": "^[0-9]{3}$"},
        "note": {"anyOf": [{"type": "string", "maxLength": 4}, {"type": "null"}]},
        "tags": {"type": "array", "items": {"type": "string"}},
        "where": {"$ref": "#/$defs/point"},
    },
    "required": ["text", "count"],
    "additionalProperties": False,
}
TOOLS = [
    Tool("edit", "Édite", PARAMETERS),
    Tool("clock", "", {"type": "object", "properties": {}, "additionalProperties": False}),
]
AWKWARD = ' a "quoted", key: {b} \\n é\n  </tool_call> </function> [ARGS] <tool_call|>\n'
CALLS = [
    ToolCall("edit", {"text": AWKWARD, "count": 3, "all": True, "note": None, "tags": ["x,y:", ""], "where": {"x": 1}}),
    ToolCall("edit", {"text": "12", "count": 1, "unit": "12", "code": "123", "note": "7"}),
    ToolCall("clock", {}),
]


@pytest.fixture(params=TEMPLATES)
def family(request):
    return request.param


def dialect_of(folder, family, special_markers=True):
    tokenizer = Tokenizer(write_tokenizer(folder, TEMPLATES[family], special_markers))
    return tokenizer, Dialect(tokenizer)


def parsed(dialect, pieces, in_reasoning=False, tools=TOOLS, **options):
    return joined(ReplyParser(dialect.reasoning, dialect.calls, tools, in_reasoning, **options), pieces)


def joined(parser, pieces):
    parts = [part for piece in pieces for part in parser.feed(piece)] + parser.feed("", last=True)
    whole = []
    for kind, group in itertools.groupby(parts, type):
        alike = list(group)
        whole += alike if kind is ToolCall else [kind("".join(part.text for part in alike))]
    return whole


def cut(text, generator):
    places = sorted(generator.choices(range(len(text) + 1), k=generator.randrange(30)))
    return [text[start:end] for start, end in itertools.pairwise([0, *places, len(text)])]


def test_reads_back_what_the_template_writes_under_any_split(tmp_path, family):
    tokenizer, dialect = dialect_of(tmp_path, family)
    assert dialect.has_tools
    generator = random.Random(1)
    for calls in [[call] for call in CALLS] + ([] if family == "llama" else [CALLS]):
        text, thought = "" if family == "llama" else "One < two [sic].", "Hm, a < b." if dialect.reasoning else ""
        prompt = dialect.encode(Conversation([Message("user", "Go"), Message("assistant", text, thought, calls)]))
        reply = tokenizer.decode(prompt, keep_special=True).split("<|assistant|>")[1].removesuffix("<|end|>")
        expected = [Reasoning(thought)] * bool(thought) + [Text(text)] * bool(text) + calls
        for pieces in [[reply], list(reply), *(cut(reply, generator) for _ in range(20))]:
            assert parsed(dialect, pieces) == expected


def test_any_jumble_parses_the_same_under_any_split(tmp_path, family):
    _, dialect = dialect_of(tmp_path, family)
    words = [*MARKERS, '{"name": "clock", "parameters": {}}', "<function=clock></function>", "call:clock{}", "clock"]
    words += ["thought", "{}", "{", "<", "[", "]", " ", "\n", "word", dialect.calls.opener, dialect.calls.closer]
    generator = random.Random(2)
    for _ in range(200):
        text = "".join(generator.choices(words, k=generator.randrange(9)))
        opened = bool(dialect.reasoning) and generator.random() < 0.3
        assert parsed(dialect, [text], opened) == parsed(dialect, text, opened), text
        assert parsed(dialect, [text], opened) == parsed(dialect, cut(text, generator), opened), text


def test_a_broken_call_stays_text(tmp_path, family):
    _, dialect = dialect_of(tmp_path, family)
    reply = f' {dialect.calls.opener}"name": "edit", {dialect.calls.closer} and so on '
    assert parsed(dialect, reply) == [Text(reply)]


def test_an_answer_in_json_is_no_call_for_llama(tmp_path):
    _, dialect = dialect_of(tmp_path, "llama")
    assert parsed(dialect, '{"name": "clock", "hands": 2}') == [Text('{"name": "clock", "hands": 2}')]


def random_reply(vocabulary, grammar, generator, end="<|end|>"):
    """Any allowed token may come, but those that close something are favoured."""
    closing = {*b'"}],\n<', *(IDS[piece] for piece in [*MARKERS, "\n</parameter>", "<|end|>", end])}
    constraint, tokens = Constraint(vocabulary, grammar), []
    while not constraint.complete:
        mask = int.from_bytes(constraint.mask(), "little")
        allowed = [token for token in range(vocabulary.vocab_size) if mask >> token & 1]
        tokens += generator.choices(allowed, [100 if token in closing else 1 for token in allowed])
        constraint.advance(tokens[-1:])
    return [token for token in tokens if token != IDS[end]]


@pytest.mark.parametrize("special_markers", [True, False])
@pytest.mark.parametrize("choice", ["required", "none", "auto"])
def test_whatever_the_grammar_allows_is_what_was_asked_for(tmp_path, family, special_markers, choice):
    tokenizer, dialect = dialect_of(tmp_path, family, special_markers)
    vocabulary = LLTokenizer(tokenizer.source(), eos_token=IDS["<|end|>"])
    lark = Lark({marker: IDS[marker] for marker in MARKERS if special_markers})
    schema = {"enum": [[1], "two"]} if choice == "auto" else None
    conversation = Conversation([], [enforced(tool, dialect.calls) for tool in TOOLS], choice)
    shape = schema and Shape("json", schema)
    grammar = reply_grammar(lark, conversation, shape, dialect.calls, dialect.reasoning, in_reasoning=False)
    generator, seen = random.Random(3), set()
    for _ in range(16 if choice == "auto" else 8):
        reply = tokenizer.decode(random_reply(vocabulary, grammar, generator), keep_special=True)
        for part in parsed(dialect, [reply], tools=conversation.tools):
            seen.add(type(part))
            if isinstance(part, ToolCall):
                jsonschema.validate(part.arguments, next(tool for tool in TOOLS if tool.name == part.name).parameters)
            elif isinstance(part, Text) and schema:
                assert part.text in ("[1]", '"two"')
    assert seen - {Reasoning} == {"required": {ToolCall}, "none": {Text}, "auto": {Text, ToolCall}}[choice]


def test_an_agents_history_fits_every_template_in_order(tmp_path, family):
    tokenizer, dialect = dialect_of(tmp_path, family)
    calls = [ToolCall("clock", {}, "toolu_1"), ToolCall("edit", {"text": "m4"}, "toolu_2")]
    history = [
        *(Message("system", "m0"), Message("system", "m1"), Message("user", "m2"), Message("user", "m3")),
        *(Message("assistant", calls=calls[::-1]), Message("tool", "m5", call_id="toolu_2")),
        *(Message("tool", "m6", call_id="toolu_1"), Message("user", "m7"), Message("assistant", "m8")),
    ]
    before = dialect.encode(Conversation(history, TOOLS))
    after = dialect.encode(Conversation([*history, Message("system", "m9"), Message("user", "Go")], TOOLS))
    text = tokenizer.decode(after)
    places = [text.index(f"m{number}") for number in range(10)]
    assert places == sorted(places)
    assert after[: len(before) - 1] == before[:-1]
    assert "Édite" in text
