"""OpenAI's responses, through its SDK."""

import json

import openai
import pytest
from scripted_model import reciting

TOOLS = [
    {"type": "function", "name": "weather", "parameters": {"type": "object"}, "strict": False},
    {"type": "function", "name": "clock", "parameters": None, "strict": None},
]


@pytest.fixture(params=["whole", "streamed"])
def respond(request, scripted):
    def run(script, items="Hi", **fields):
        fields = {"model": "any", "input": items, "extra_body": reciting(script), **fields}
        if request.param == "whole":
            return scripted.openai.responses.create(**fields)
        with scripted.openai.responses.stream(**fields) as stream:
            events = list(stream)
        response = events[-1].response
        assert [event.sequence_number for event in events] == list(range(len(events)))
        assert "".join(e.delta for e in events if e.type == "response.output_text.delta") == response.output_text
        assert [e.item.id for e in events if e.type == "response.output_item.done"] == [i.id for i in response.output]
        return response

    return run


def test_text_and_usage(respond):
    respond("hello", "Hi " * 50, instructions="Be brief.")
    response = respond("hello", "Hi " * 50, instructions="Be brief.")
    assert (response.status, response.output_text) == ("completed", "Hello, world!")
    assert (response.usage.input_tokens, response.usage.output_tokens) == (len("system: Be brief.user: ") + 155, 5)
    assert response.usage.input_tokens_details.cached_tokens >= 150


def test_the_length_limit(respond):
    response = respond("hello", max_output_tokens=2)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert response.output_text == "Hello, "


def test_logprobs(respond):
    (message,) = respond("euro", top_logprobs=1).output
    assert b"".join(bytes(entry.bytes) for entry in message.content[0].logprobs) == "5 € each".encode()


def test_reasoning_comes_first_and_goes_back(respond):
    reasoning, message = respond("thought").output
    assert (reasoning.content[0].text, message.content[0].text) == ("Let me see.", "It is 42.")
    asked, empty = (
        {"role": "user", "content": "Hi"},
        {"type": "reasoning", "id": "rs_1", "summary": [], "content": None},
    )
    full, bare = (respond("hello", [asked, item, message, asked]) for item in (reasoning, empty))
    assert full.usage.input_tokens - bare.usage.input_tokens == len("\nLet me see.\n\n\n") + 2


def test_calls_go_back_as_one_turn(respond, scripted):
    message, first, second = respond("calls", tools=TOOLS).output
    assert (first.name, json.loads(first.arguments)) == ("weather", {"city": "Lomé"})
    assert (second.name, second.arguments) == ("clock", "{}") and first.call_id != second.call_id
    result = {
        "type": "function_call_output",
        "call_id": first.call_id,
        "output": [{"type": "input_text", "text": "30"}],
    }
    calls = [{"type": "function", "function": {"name": c.name, "arguments": c.arguments}} for c in (first, second)]
    as_chat = [{"role": "assistant", "content": "I will look.", "tool_calls": calls}, {"role": "tool", "content": "30"}]
    expected = scripted.chat(as_chat, max_tokens=1).usage.prompt_tokens
    assert respond("hello", [message, first, second, result]).usage.input_tokens == expected


def test_a_custom_tool_in_a_namespace(respond):
    tools = [{"type": "namespace", "name": "files", "description": "", "tools": [{"type": "custom", "name": "patch"}]}]
    (call,) = respond("patch", tools=tools).output
    assert (call.type, call.namespace, call.name, call.input) == ("custom_tool_call", "files", "patch", "+a\n-b")


def test_hosted_tools_are_left_out(respond):
    searched = {"type": "web_search_call", "id": "ws_1", "status": "completed"}
    response = respond("hello", [searched, {"role": "user", "content": "Hi"}], tools=[{"type": "web_search"}])
    assert response.usage.input_tokens == respond("hello").usage.input_tokens


def test_a_forced_call_and_a_schema(respond):
    (call,) = respond("hello", tools=TOOLS, tool_choice={"type": "function", "name": "clock"}).output
    assert (call.name, call.arguments) == ("clock", "{}")
    text = {"format": {"type": "json_schema", "name": "n", "schema": {"const": [1]}}}
    assert respond("hello", text=text).output_text == "[1]"


def test_stored_state_is_refused(respond):
    with pytest.raises(openai.BadRequestError, match="nothing is stored"):
        respond("hello", previous_response_id="resp_1")
