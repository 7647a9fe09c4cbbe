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
