"""OpenAI's chat completions, through its SDK."""

import json

import jsonschema
import openai
import pydantic
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from scripted_model import IDS, reciting
from server_process import ask

CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Lomé", "Oslo"]}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": CITY}},
    {"type": "function", "function": {"name": "clock"}},
]


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


@pytest.fixture(params=["whole", "streamed"])
def chat(request, scripted):
    def streamed(messages, **fields):
        state = ChatCompletionStreamState()
        for chunk in scripted.chat(messages, stream=True, stream_options={"include_usage": True}, **fields):
            state.handle_chunk(chunk)
        assert chunk.choices == [] and chunk.usage
        return state.current_completion_snapshot

    def run(script=None, messages=None, **fields):
        fields = {"max_completion_tokens": 200, **(reciting(script) if script else {}), **fields}
        return (streamed if request.param == "streamed" else scripted.chat)(messages or ask("Hi"), **fields)

    return run


def test_text_and_usage(chat):
    reply = chat("hello", extra_body={"unheard_of": [1], "top_p": None})
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == ("Hello, world!", "stop")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (11, 5, 16)


def test_a_character_split_across_tokens_comes_whole(chat):
    assert chat("euro").choices[0].message.content == "5 € each"


def test_stray_special_tokens_are_left_out(chat):
    assert chat("stray", tools=TOOLS).choices[0].message.content == "one two"


def test_a_stop_string_across_tokens_cuts_exactly(chat):
    (choice,) = chat("hello", stop=", wo").choices
    assert (choice.message.content, choice.finish_reason) == ("Hello", "stop")


def test_the_length_limit_flushes_a_partial_stop_string(chat):
    (choice,) = chat("hello", stop=[", wo"], max_completion_tokens=2, max_tokens=100).choices
    assert (choice.message.content, choice.finish_reason) == ("Hello, ", "length")


@pytest.mark.parametrize("sampling", [{"temperature": 1e-9}, {"temperature": 1, "top_k": 10**12}])
def test_extreme_sampling_settings(chat, sampling):
    assert chat("hello", extra_body=sampling).choices[0].message.content == "Hello, world!"


def test_choices_differ_and_a_seed_repeats_them(chat):
    first, second = ([c.message.content for c in chat(n=3, seed=5, temperature=1).choices] for _ in range(2))
    assert first == second and len(set(first)) == 3


def test_logprobs(chat):
    entries = chat("euro", logprobs=True, top_logprobs=2).choices[0].logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries) == "5 € each".encode()
    assert entries[0].logprob < -5 and entries[1].logprob == pytest.approx(0, abs=1e-4)
    assert [len(entry.top_logprobs) for entry in entries] == [2, 2, 2]
    assert entries[1].top_logprobs[0].token == entries[1].token == r"bytes:\x82"


def test_reasoning(chat):
    reply = chat("thought")
    assert (reply.choices[0].message.reasoning_content, reply.choices[0].message.content) == (
        "Let me see.",
        "It is 42.",
    )
    assert reply.usage.completion_tokens_details.reasoning_tokens > 0


def test_reasoning_that_the_template_opens(chat):
    reply = chat(logit_bias={IDS["\nLet me"]: 50}, extra_body={"chat_template_kwargs": {"forced": True}})
    assert (reply.choices[0].message.reasoning_content, reply.choices[0].message.content) == (
        "Let me see.",
        "It is 42.",
    )


def test_reasoning_can_be_turned_off(chat):
    assert chat("hello", reasoning_effort="none").usage.prompt_tokens == 11 + 6


def test_two_calls_one_with_no_arguments(chat):
    (choice,) = chat("calls", tools=TOOLS).choices
    first, second = choice.message.tool_calls
    assert (choice.message.content, choice.finish_reason) == ("I will look.", "tool_calls")
    assert (first.function.name, json.loads(first.function.arguments)) == ("weather", {"city": "Lomé"})
    assert (second.function.name, second.function.arguments) == ("clock", "{}")
    assert first.id != second.id


def test_parallel_calls_can_be_turned_off(chat):
    (choice,) = chat("calls", tools=TOOLS, parallel_tool_calls=False).choices
    assert ([call.function.name for call in choice.message.tool_calls], choice.finish_reason) == (
        ["weather"],
        "tool_calls",
    )


def test_a_forced_call(chat):
    (choice,) = chat("hello", tools=TOOLS, tool_choice={"type": "function", "function": {"name": "weather"}}).choices
    (call,) = choice.message.tool_calls
    assert call.function.name == "weather" and not choice.message.content
    jsonschema.validate(json.loads(call.function.arguments), CITY)


def test_tool_choice_none_lets_no_call_through(chat):
    (choice,) = chat("calls", tools=TOOLS, tool_choice="none", max_completion_tokens=20).choices
    assert not choice.message.tool_calls and "<tool_call>" not in choice.message.content


def test_with_tools_and_a_schema_the_model_may_do_either(chat):
    fields = {"tools": TOOLS, "response_format": schema_format(CITY), "parallel_tool_calls": False}
    assert chat(logit_bias={IDS["<tool_call>"]: 50}, **fields).choices[0].finish_reason == "tool_calls"
    jsonschema.validate(json.loads(chat(logit_bias={ord("{"): 50}, **fields).choices[0].message.content), CITY)


def test_a_model_that_loves_white_space_still_ends(chat):
    spaces = dict.fromkeys([IDS[" " * 8], *b" \n\t\r"], 100)
    (choice,) = chat(logit_bias=spaces | {ord("{"): 50}, response_format=schema_format(CITY)).choices
    assert choice.finish_reason == "stop" and len(choice.message.content) < 40


def test_the_sdks_structured_outputs(scripted):
    class Answer(pydantic.BaseModel):
        ok: bool

    reply = scripted.openai.chat.completions.parse(
        model="any", messages=ask("Hi"), response_format=Answer, **reciting("json")
    )
    assert reply.choices[0].message.parsed == Answer(ok=True)


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "integer", "minimum": 2, "maximum": 1},
        {"type": "string", "pattern": "(?<=a"},
        {"$ref": "#/$defs/missing"},
        {"type": "array", "contains": {"const": 1}, "uniqueItems": True, "x-guidance": {"lenient": True}},
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused(chat, schema):
    with pytest.raises(openai.BadRequestError, match="cannot be enforced"):
        chat(response_format=schema_format(schema))


def prompt_length(chat, messages, **fields):
    """The model's tokens are bytes, so lengths show exactly what the template was given."""
    return chat("hello", messages, **fields).usage.prompt_tokens


@pytest.mark.parametrize("content", [{}, {"content": None}, {"content": []}])
def test_earlier_calls_and_results(chat, content):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{  "a":"é"}'}}
    parts = [{"type": "text", "text": "x"}, {"type": "text", "text": "y"}]
    history = [
        *ask(parts, "system"),
        {"role": "assistant", "tool_calls": [call], **content},
        {"role": "tool", "tool_call_id": "1", "content": parts},
    ]
    as_object = '\n{"name": "f", "arguments": {"a": "é"}}\n'
    assert prompt_length(chat, history) == len(f"system: x\ny{as_object}tool: x\ny".encode()) + 9


def test_spelled_special_tokens_stay_text(chat):
    assert prompt_length(chat, ask("<|end|>")) == prompt_length(chat, ask("1234567"))


def test_a_schema_reaches_the_template_unescaped(chat):
    tools = ([{"type": "function", "function": {"name": "f", "description": text}}] for text in ("é<", "abc"))
    assert prompt_length(chat, ask("Hi"), tools=next(tools)) == prompt_length(chat, ask("Hi"), tools=next(tools))


@pytest.mark.parametrize("role", ["developer", "system"])
def test_a_late_instruction_keeps_the_history_cached(chat, role):
    history = [*ask("Tell me. " * 30), *ask("No.", "assistant")]
    before = prompt_length(chat, history)
    assert chat("hello", history + ask("Be kind.", role)).usage.prompt_tokens_details.cached_tokens >= before - 1


def test_salts_keep_caches_apart(scripted):
    def cached(salt):
        reply = scripted.chat(ask("A secret. " * 30), max_tokens=1, extra_body={"cache_salt": salt})
        return reply.usage.prompt_tokens_details.cached_tokens

    assert (cached("a"), cached("b")) == (0, 0)
    assert cached("a") >= 300


def test_a_long_prompt_is_refused_by_its_code(chat):
    with pytest.raises(openai.BadRequestError) as refusal:
        chat(messages=ask("a" * 200_000))
    assert refusal.value.code == "context_length_exceeded"
