"""What SmolLM3's chat template needs: it lists tools but writes no calls, and reasons unless told not to."""

import json
import shutil

import pytest

from hysparse import Engine, Error
from hysparse.server.conversation import Conversation, Message, Tool, ToolCall
from hysparse.server.dialect import Dialect

TEMPLATE = """{% for tool in tools or [] %}{{ tool | string }}{% endfor %}
{%- for m in messages %}{{ '<|assistant|>' if m.role == 'assistant' else '<|user|>' }}{{ m.content }}<|end|>{% endfor %}
<|assistant|>{% if enable_thinking is false %}<think></think>{% endif %}"""
WRITTEN = '<tool_call>\n{"name": "read", "arguments": {"path": "é.py"}}\n</tool_call>'
QUESTION = [{"role": "user", "content": "Why?"}]


@pytest.fixture
def folder(checkout, model_copy):
    config = json.loads((checkout / "tests/data/families/smollm3/config.json").read_text()) | {"vocab_size": 264}
    (model_copy / "config.json").write_text(json.dumps(config))
    (model_copy / "chat_template.jinja").write_text(TEMPLATE)
    return model_copy


@pytest.fixture
def engine(folder):
    with Engine(folder, random_weights=True, device="cpu") as engine:
        yield engine


def test_the_servers_history_has_calls_as_the_model_wrote_them(engine):
    dialect, call = Dialect(engine.tokenizer), ToolCall("read", {"path": "é.py"}, "1")
    messages = [
        Message("user", "Go"),
        Message("assistant", "So:", calls=[call, call]),
        Message("tool", "x", call_id="1"),
    ]
    text = engine.tokenizer.decode(dialect.encode(Conversation(messages, [Tool("read")])), keep_special=True)
    assert f"<|assistant|>So:\n{WRITTEN}\n{WRITTEN}<|end|><|user|>x<|end|>" in text
    assert dialect.has_tools and text.startswith("{'type': 'function'")


@pytest.mark.parametrize("arguments", [{"path": "é.py"}, '{"path":"\\u00e9.py"}'])
def test_the_librarys_history_has_them_too(engine, arguments):
    call = {
        "role": "assistant",
        "content": None,
        "tool_calls": [{"function": {"name": "read", "arguments": arguments}}],
    }
    assert f"<|assistant|>{WRITTEN}<|end|>" in engine.tokenizer.render_chat([*QUESTION, call])
    with pytest.raises(Error, match="a name and JSON"):
        engine.generate([*QUESTION, {**call, "tool_calls": [{}]}])


def test_it_reasons_only_if_asked(command, folder):
    def prompt_tokens(*options):
        report = command.json("run", "Why?", "--model", folder, "--random-weights", "--max-tokens", 1, *options)
        return report["usage"]["prompt_tokens"]

    assert prompt_tokens() == prompt_tokens("--think") + len("<think></think>")


def test_other_families_follow_their_template(checkout, folder):
    shutil.copy(checkout / "python/hysparse/models/needle-4m/config.json", folder)
    with Engine(folder, device="cpu") as engine:
        assert engine.encode(QUESTION) == engine.encode(QUESTION, think=True) != engine.encode(QUESTION, think=False)
