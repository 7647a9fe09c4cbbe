"""Anthropic's messages, through its SDK."""

import anthropic
import pytest
from scripted_model import reciting
from server_process import ask

TOOLS = [
    {"name": "weather", "description": "Now", "input_schema": {"type": "object"}},
    {"name": "clock", "input_schema": {"type": "object", "properties": {}, "additionalProperties": False}},
]


@pytest.fixture(params=["whole", "streamed"])
def create(request, scripted):
    def run(script, messages=None, max_tokens=200, **fields):
        fields |= {"model": "any", "messages": messages or ask("Hi"), "extra_body": reciting(script)}
        if request.param == "whole":
            return scripted.anthropic.messages.create(max_tokens=max_tokens, **fields)
        with scripted.anthropic.messages.stream(max_tokens=max_tokens, **fields) as stream:
            return stream.get_final_message()

    return run


@pytest.fixture
def count(scripted):
    return lambda messages, **fields: (
        scripted.anthropic.messages.count_tokens(model="any", messages=messages, **fields).input_tokens
    )


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, ("Hello, world!", "end_turn", None)),
        ({"max_tokens": 2}, ("Hello, ", "max_tokens", None)),
        ({"stop_sequences": ["!", ", wo"]}, ("Hello", "stop_sequence", ", wo")),
    ],
)
def test_text_and_why_it_ends(create, fields, expected):
    message = create("hello", **fields)
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == expected


def test_the_beta_path(scripted):
    message = scripted.anthropic.beta.messages.create(
        model="any", messages=ask("Hi"), max_tokens=9, extra_body=reciting("hello")
    )
    assert message.content[0].text == "Hello, world!"


def test_cached_and_uncached_tokens_add_up_to_the_count(create, count, request):
    system = [{"type": "text", "text": "Rules. " * 40, "cache_control": {"type": "ephemeral"}}]
    create("hello", system=system, tools=TOOLS)
    usage = create("hello", ask(request.node.name), system=system, tools=TOOLS).usage
    assert usage.cache_read_input_tokens > 280 and usage.input_tokens > 0
    total = usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens
    assert total == count(ask(request.node.name), system=system, tools=TOOLS)


def test_claude_codes_billing_block_and_hosted_tools_are_left_out(count):
    system = [{"type": "text", "text": "x-anthropic-billing-header: cch=1f;"}]
    assert count(ask("Hi"), system=system, tools=[{"type": "web_search_20250305", "name": "web_search"}]) == count(
        ask("Hi")
    )


def test_thinking_goes_back_with_its_signature(create, count):
    thinking, text = create("thought", thinking={"type": "adaptive"}).content
    assert (thinking.thinking, text.text) == ("Let me see.", "It is 42.") and thinking.signature
    redacted = {"type": "redacted_thinking", "data": "x"}
    full, bare = (
        count([*ask("Hi"), *ask([block, text], "assistant"), *ask("Go on")]) for block in (thinking, redacted)
    )
    assert full - bare == len("\nLet me see.\n\n\n") + 2


def test_calls_and_their_results(create, count):
    message = create("calls", tools=TOOLS)
    text, first, second = message.content
    assert (text.text, message.stop_reason) == ("I will look.", "tool_use") and first.id != second.id
    assert [(call.name, call.input) for call in (first, second)] == [("weather", {"city": "Lomé"}), ("clock", {})]
    results = [
        {"type": "tool_result", "tool_use_id": first.id, "content": [{"type": "text", "text": "30"}]},
        {"type": "tool_result", "tool_use_id": second.id},
        {"type": "text", "text": "So?"},
    ]
    history = [*ask("Hi"), *ask(message.content, "assistant")]
    assert count(history + ask(results)) - count(history) == len("tool: 30tool: user: So?") + 6


def test_a_forced_call_and_a_schema(create):
    (call,) = create("hello", tools=TOOLS, tool_choice={"type": "tool", "name": "clock"}).content
    assert (call.name, call.input) == ("clock", {})
    config = {"format": {"type": "json_schema", "schema": {"const": [1]}}}
    assert create("hello", output_config=config).content[0].text == "[1]"


def test_a_last_assistant_message_is_continued(count):
    assert count([*ask("Hi"), *ask("Well,", "assistant")]) == count(ask("Hi")) + len("Well,")


def test_a_long_prompt_is_refused_in_the_words_that_clients_know(create):
    with pytest.raises(anthropic.BadRequestError) as refusal:
        create("hello", ask("a" * 5000))
    error = {"type": "invalid_request_error", "message": "prompt is too long: 5009 tokens > 4096 maximum"}
    assert refusal.value.body == {"type": "error", "error": error}
