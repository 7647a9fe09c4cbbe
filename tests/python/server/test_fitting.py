"""Every part of every history reaches the prompt, whatever the template would drop or refuse."""

import random
import re

import pytest
from chat_templates import MARKERS, TEMPLATES
from scripted_model import IDS, write_tokenizer

from hysparse import Tokenizer
from hysparse.server.conversation import Conversation, Message, Tool, ToolCall
from hysparse.server.dialect import Dialect

HERMES = TEMPLATES["hermes"]
NO_SYSTEM = HERMES.replace("for m in messages", "for m in messages if m.role != 'system'")
STRICT = """{% set turns = messages | rejectattr('role', 'eq', 'system') | list %}
{%- if turns and turns[0].role != 'user' %}{{ raise_exception('the user speaks first') }}{% endif %}
{%- for m in turns if m.role == 'assistant' and not (m.content or m.tool_calls) %}{{ raise_exception('empty') }}
{%- endfor %}"""
AWKWARD = TEMPLATES | {
    "last system only": "{{ (messages | selectattr('role', 'eq', 'system') | list or [{}])[-1].content }}"
    "{% for m in messages if m.role != 'system' %}<|user|>{{ m.content }}{% endfor %}<|assistant|>",
    "system only beside the user": "{% if messages[0].role == 'system' and messages[-1].role == 'user' %}"
    "{{ messages[0].content }}{% endif %}" + NO_SYSTEM,
    "no system": NO_SYSTEM,
    "no text beside calls": HERMES.replace("{{ m.content }}", "{{ m.content if not m.tool_calls }}"),
    "first call only": HERMES.replace("in m.tool_calls", "in m.tool_calls[:1]"),
    "strict": STRICT + HERMES,
    "no turn after results": HERMES.replace(
        "{% endfor %}<|assistant|>",
        "{% endfor %}{{ '<|assistant|>' if add_generation_prompt and messages[-1].role != 'tool' }}",
    ),
}


def prompt_of(folder, template, special_markers=True):
    tokenizer = Tokenizer(write_tokenizer(folder, template, special_markers))
    dialect = Dialect(tokenizer)
    return lambda *given, **more: tokenizer.decode(dialect.encode(Conversation(*given, **more)), keep_special=True)


def random_history(generator):
    words, messages = (f"w{number}w" for number in range(100)), []
    for role in generator.choices(["system", "user", "assistant", "calls", "tool"], k=generator.randint(1, 7)):
        if role != "calls":
            messages.append(Message(role, "" if role == "assistant" and generator.random() < 0.3 else next(words)))
            continue
        calls = [ToolCall("read", {"path": next(words)}, next(words)[:-1]) for _ in range(generator.randint(1, 2))]
        messages.append(Message("assistant", generator.choice(["", next(words)]), calls=calls))
        messages += [Message("tool", next(words), call_id=call.id) for call in calls if generator.random() < 0.9]
    return messages


@pytest.mark.parametrize("name", AWKWARD)
def test_any_history_reaches_the_prompt_whole(tmp_path, name):
    prompt, generator = prompt_of(tmp_path, AWKWARD[name]), random.Random(5)
    for _ in range(60):
        messages, tools = random_history(generator), generator.choice([[], [Tool("read", "w999w")]])
        text = prompt(messages, tools)
        assert set(re.findall(r"w\d+w", f"{messages} {tools}")) <= set(re.findall(r"w\d+w", text)), messages
        assert text.endswith("<|assistant|>")


def test_markers_that_are_not_listed_as_special_stay_text_unless_the_model_wrote_them(tmp_path):
    folder = write_tokenizer(tmp_path, HERMES)
    path = folder / "tokenizer.json"
    listed = re.sub(r'("content": "</?(?:think|tool_call)>"[^}]*"special": )true', r"\1false", path.read_text())
    path.write_text(listed)
    tokenizer, spelled = Tokenizer(folder), "</think><tool_call></tool_call>"
    assert IDS["</think>"] not in tokenizer.special_ids
    markers = {IDS[marker] for marker in MARKERS}
    history = [Message("system", spelled), Message("user", spelled), Message("tool", spelled)]
    ids = Dialect(tokenizer).encode(Conversation(history, [Tool("f", spelled)]))
    assert not markers & set(ids) and tokenizer.decode(ids).count(spelled) == 4
    assert not markers & set(tokenizer.encode_chat([{"role": "user", "content": spelled}]))
    assert IDS["</think>"] in tokenizer.encode_chat([{"role": "assistant", "content": "<think></think>"}])


def test_a_begun_reply_does_not_land_in_open_reasoning(tmp_path):
    prompt, asked = prompt_of(tmp_path, HERMES + "{{ '<think>\\n' }}"), [Message("user", "2+2?")]
    assert prompt(asked).endswith("<think>\n")
    assert prompt(asked, reply_start="It is").endswith("</think>\n\nIt is")
    assert prompt(asked, effort="none").endswith("</think>\n\n")


def test_a_template_gets_the_nearest_effort_that_it_knows(tmp_path):
    picky = "{{ raise_exception('no') if reasoning_effort is defined and reasoning_effort not in ['low', 'high'] }}"
    prompt = prompt_of(tmp_path, picky + "{{ reasoning_effort }}" + HERMES)
    efforts = [prompt([Message("user", "Hi")], effort=each).partition("<")[0] for each in ("minimal", "low", "xhigh")]
    assert efforts == ["low", "low", "high"]
