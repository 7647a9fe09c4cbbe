import json
import re

import pytest

from hysparse import Error, Tokenizer
from hysparse.text.documents import read_documents

LINES = '{"text": "é\u2028a", "hard": true}\n\n{"messages": [{"role": "user", "content": "b"}]}\n'


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_files_as_people_save_them(tmp_path, encoding, newline):
    for name in ("a.JSONL", "b.txt"):
        (tmp_path / name).write_text(LINES, encoding=encoding, newline=newline)
    text, chat, whole = read_documents([tmp_path / "a.JSONL", tmp_path / "b.txt"])
    assert (text.text, text.fields, text.line) == ("é\u2028a", {"hard": True}, 1)
    assert (chat.messages, chat.line) == ([{"role": "user", "content": "b"}], 3)
    assert whole.text == LINES


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"text": "cut', "not valid JSON"),
        ("[1]", "not a JSON object"),
        ('{"text": 1}', 'needs "text"'),
        ('{"messages": []}', "the messages must be a list"),
        ('{"messages": [{"role": "user"}, {"content": "a"}]}', "message 2 needs a role"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, message):
    (tmp_path / "a.jsonl").write_text(LINES + line, encoding="utf-8")
    with pytest.raises(Error, match=re.escape(f"a.jsonl, line 4: {message}")):
        list(read_documents(tmp_path / "a.jsonl"))


def test_messages_take_the_form_of_templates(tmp_path):
    call = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f", "arguments": '{"x": 1}'}}]}
    result = {"role": "tool", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]}
    (tmp_path / "a.jsonl").write_text(json.dumps({"messages": [call, result]}))
    (document,) = read_documents(tmp_path / "a.jsonl")
    assert [message["content"] for message in document.messages] == ["", "ab"]
    assert document.messages[0]["tool_calls"][0]["function"]["arguments"] == {"x": 1}


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("m.content", [("u:a;a:B;u:c;a:D;", ["B;", "D;"])]),
        ("m.content if loop.last else m.content | lower", [("u:a;a:B;", ["B;"]), ("u:a;a:b;u:c;a:D;", ["D;"])]),
    ],
)
def test_replies_keep_the_context_they_were_written_in(model_copy, content, expected):
    turns = "{% for m in messages %}{{ m.role[0] }}:{{ " + content + " }};{% endfor %}"
    (model_copy / "chat_template.jinja").write_text(turns + "{{ 'a:' if add_generation_prompt }}")
    messages = [{"role": "assistant" if text.isupper() else "user", "content": text} for text in "aBcD"]
    (model_copy / "a.jsonl").write_text(json.dumps({"messages": messages}))
    tokenizer = Tokenizer(model_copy)
    replies = next(read_documents(model_copy / "a.jsonl")).replies(tokenizer)
    decode = tokenizer.decode
    assert [(decode(ids), [decode(ids[i] for i in turn) for turn in turns]) for ids, turns in replies] == expected


RECORDS = [{"text": "é"}, {"messages": [{"role": "user", "content": "b"}]}]


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
@pytest.mark.parametrize(
    "text", [json.dumps(RECORDS), json.dumps(RECORDS, indent=2), "\n".join(map(json.dumps, RECORDS))], ids=len
)
def test_an_array_or_lines_under_either_name(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    first, second = read_documents(tmp_path / name)
    assert (first.text, second.messages) == ("é", RECORDS[1]["messages"])


def test_a_bad_item_of_an_array_is_placed(tmp_path):
    (tmp_path / "a.json").write_text('[\n{"text": "a"},\n{"text": 1}\n]')
    with pytest.raises(Error, match=r"a\.json, line 3: needs"):
        list(read_documents(tmp_path / "a.json"))


def test_bytes_that_are_not_utf8_are_refused_with_their_place(tmp_path):
    path = tmp_path / "a.txt"
    path.write_bytes("one\n\ufffd caf".encode() + b"\xe9")
    with pytest.raises(Error, match=r"a\.txt, line 2, column 6: this is not UTF-8.*--encoding"):
        list(read_documents(path))
    texts = [next(read_documents(path, encoding)).text for encoding in ("cp1252", "replace")]
    assert texts == ["one\nï¿½ café", "one\n\ufffd caf\ufffd"]
    with pytest.raises(Error, match="not an encoding"):
        list(read_documents(path, "klingon"))
