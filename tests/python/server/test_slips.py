"""Calls come back as the model meant them."""

import pytest
from test_syntaxes import dialect_of, parsed

from hysparse.server.conversation import Tool, ToolCall
from hysparse.server.events import Reasoning, Text

TEXT = {"type": "string"}
PROPERTIES = {
    "old": {"anyOf": [TEXT, {"type": "null"}]},
    "new": {"type": "string", "minLength": 1},
    "level": {"enum": ["1", "2"]},
    "either": {"type": ["string", "integer"]},
    "lines": {"type": "array"},
    "path": TEXT,
    "content": TEXT,
}
TOOLS = [Tool("read", "", {"type": "object", "properties": PROPERTIES})]
READ = ToolCall("read", {"path": "a.txt"})
XML = "<function=read>\n<parameter=path>\na.txt\n</parameter>\n</function>\n</tool_call>"
JSON = '{"name": "read", "arguments": {"path": "a.txt"}}'
LLAMA = JSON.replace("arguments", "parameters")
parameter = "<parameter={}>\n{}\n</parameter>\n".format


def read(folder, family, reply, in_reasoning=False, **options):
    dialect = dialect_of(folder, family)[1]
    whole, by_character = (parsed(dialect, pieces, in_reasoning, TOOLS, **options) for pieces in ([reply], reply))
    assert whole == by_character
    return whole


@pytest.mark.parametrize(
    ("body", "arguments"),
    [
        (parameter("old", '"use strict"'), {"old": '"use strict"'}),
        (parameter("old", "null"), {"old": None}),
        (parameter("old", "12"), {"old": "12"}),
        (parameter("new", "'a' 'b'"), {"new": "'a' 'b'"}),
        (parameter("level", "1"), {"level": "1"}),
        (parameter("either", "1") + parameter("lines", "['a', 1]"), {"either": 1, "lines": ["a", 1]}),
        (parameter("content", "\n  a\n"), {"content": "\n  a\n"}),
        (parameter("content", "a\n<parameter=other>\nb"), {"content": "a\n<parameter=other>\nb"}),
        ("<parameter=path>\na.txt\n" + parameter("content", "hi"), {"path": "a.txt", "content": "hi"}),
    ],
)
def test_xml_values_are_unchanged(tmp_path, body, arguments):
    reply = f"<tool_call>\n<function=read>\n{body}</function>\n</tool_call>"
    assert read(tmp_path, "qwen-coder", reply) == [ToolCall("read", arguments)]


@pytest.mark.parametrize(
    ("family", "reply", "expected"),
    [
        ("qwen-coder", "I will look.\n\n" + XML, [Text("I will look."), READ]),
        ("qwen-coder", "<tool_call>\n" + XML.replace("</parameter>\n", ""), [READ]),
        ("qwen-coder", "<tool_call>\n" + XML.replace("</function>\n", ""), [READ]),
        ("qwen-coder", "<tool_call>\n" + XML.removesuffix("</tool_call>"), [READ]),
        ("qwen-coder", "Write <function=other> there.", [Text("Write <function=other> there.")]),
        ("llama", f"{LLAMA}; {LLAMA}", [READ, READ]),
        ("hermes", f"```json\n{JSON}\n```", [READ]),
        ("hermes", JSON, [READ]),
        ("hermes", f"<tool_call>{JSON}\n{JSON}</tool_call>", [READ, READ]),
        ("hermes", f"<tool_call>{JSON[:-1]}</tool_call>", [READ]),
        ("hermes", f"<tool_call>{JSON}}}</tool_call>", [READ]),
        ("hermes", "<tool_call>" + JSON.replace('"', "'") + "</tool_call>", [READ]),
        ("hermes", f"Like this: {JSON}", [Text(f"Like this: {JSON}")]),
        ("hermes", '{"name": "read", "pages": 3}', [Text('{"name": "read", "pages": 3}')]),
    ],
)
def test_common_slips_are_forgiven_and_text_stays_text(tmp_path, family, reply, expected):
    assert read(tmp_path, family, reply) == expected


def test_a_call_ends_unclosed_reasoning_but_a_draft_does_not(tmp_path):
    call = f"<tool_call>{JSON}</tool_call>"
    assert read(tmp_path, "hermes", f"I need it.\n{call}", True) == [Reasoning("I need it."), READ]
    assert read(tmp_path, "hermes", f"Or {call}?</think>No.", True) == [Reasoning(f"Or {call}?"), Text("No.")]


def test_stop_strings_cut_only_the_text(tmp_path):
    reply = f"A path.</think><tool_call>{JSON}</tool_call>The path is"
    assert read(tmp_path, "hermes", reply, True, stop=["path"]) == [Reasoning("A path."), READ, Text("The ")]
