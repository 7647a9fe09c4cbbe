"""A field that changes the result is honoured or refused, and no item of a history ends a conversation."""

import json
import re

import jsonschema
import pytest
from scripted_model import IDS, reciting
from server_process import ask

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
USER = {"role": "user", "content": "Go on."}
SCHEMA = {"const": [1, 2]}
TEXT = {"type": "string"}


@pytest.fixture
def post(scripted):
    def send(path, **body):
        status, reply = scripted.send(path, {"messages": [USER], "input": [USER], **reciting("hello"), **body})
        assert status == 200, reply
        return reply

    return send


def text_of(reply):
    return reply["choices"][0]["message"]["content"]


def tool(name, strict=False, **properties):
    parameters = {"type": "object", "properties": properties, "required": [*properties]}
    return {"type": "function", "function": {"name": name, "parameters": parameters, "strict": strict}}


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"guided_choice": ["Nile", "Rhine"]}, "Nile|Rhine"),
        ({"guided_regex": r"\d{3}/"}, r"\d{3}/"),
        ({"guided_json": json.dumps(SCHEMA)}, r"\[1, ?2\]"),
        ({"guided_json": SCHEMA, "stop": ["1"]}, r"\[1, ?2\]"),
        ({"guided_grammar": 'start: "a" "b"'}, "ab"),
        ({"grammar": 'root ::= "x" [0-9]'}, r"x\d"),
        ({"structured_outputs": {"choice": ["Nile"]}}, "Nile"),
        ({"structured_outputs": {"json": SCHEMA}}, r"\[1, ?2\]"),
        ({"response_format": {"type": "json_object", "schema": SCHEMA}}, r"\[1, ?2\]"),
        ({"stop_token_ids": [IDS["wor"]]}, "Hello, "),
        ({"allowed_token_ids": [ord("z")], "n_predict": 3}, "zzz"),
        ({"min_tokens": 7, "max_tokens": 7}, "(?s)Hello, world!.+"),
        ({"max_tokens": -1, "top_k": -1, "seed": -1}, "Hello, world!"),
        ({"tools": [{"type": "web_search"}]}, "Hello, world!"),
    ],
    ids=str,
)
def test_other_servers_fields(post, fields, pattern):
    assert re.fullmatch(pattern, text_of(post(CHAT, **fields)))


@pytest.mark.parametrize("fields", [{"use_beam_search": True}, {"bad_words": ["a"]}, {"mirostat": 2}], ids=str)
def test_what_cannot_be_honoured_is_refused_by_name(scripted, fields):
    status, reply = scripted.send(CHAT, {"messages": [USER], **fields})
    assert status == 400 and next(iter(fields)) in reply["error"]["message"]


def test_a_seed_of_minus_one_is_fresh_each_time(post):
    assert len({text_of(post(CHAT, logit_bias={}, seed=-1, temperature=1, max_tokens=20)) for _ in range(4)}) > 1


def test_the_older_form_of_calls(scripted):
    fields = {"functions": [{"name": "clock"}], "function_call": {"name": "clock"}}
    (choice,) = scripted.chat([USER], **fields).choices
    assert (choice.finish_reason, choice.message.function_call.name) == ("function_call", "clock")
    (cut,) = scripted.chat([USER], max_tokens=5, **fields).choices
    assert (cut.finish_reason, cut.message.content) == ("length", "")
    history = [USER, choice.message, {"role": "function", "name": "clock", "content": "noon"}]
    assert scripted.chat(history, max_tokens=1).usage.prompt_tokens > 50


def test_the_last_message_is_continued(post):
    fields = {"messages": [USER, *ask("Well,", "assistant")], "add_generation_prompt": False}
    begun, plain = post(CHAT, continue_final_message=True, **fields), post(CHAT)
    assert begun["usage"]["prompt_tokens"] == plain["usage"]["prompt_tokens"] + len("Well,")


def test_replies_name_the_model_that_answered(post, scripted):
    name = scripted.openai.models.list().data[0].id
    assert {post(path, model="gpt-9", prompt=None)["model"] for path in (CHAT, MESSAGES, RESPONSES)} == {name}


def test_a_full_context_is_told_from_the_length_limit(post):
    reply = post(MESSAGES, messages=ask("a" * 4080), max_tokens=100, ignore_eos=True)
    assert reply["stop_reason"] == "model_context_window_exceeded"


def results(*content, **fields):
    use = {"role": "assistant", "content": [{"type": "tool_use", "id": "t", "name": "Read", "input": {}}]}
    return [USER, use, *ask([{"type": "tool_result", "tool_use_id": "t", "content": [*content], **fields}])]


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (MESSAGES, {"messages": results(is_error=True)}),
        (MESSAGES, {"messages": results({"type": "image", "source": {"type": "base64", "data": "AAAA"}})}),
        (MESSAGES, {"messages": results({"type": "document", "source": {"type": "base64", "data": "AAAA"}})}),
        (MESSAGES, {"messages": results({"type": "tool_reference", "tool_name": "Grep"})}),
        (MESSAGES, {"messages": results(), "tools": [{"type": "bash_20250124", "name": "bash"}]}),
        (MESSAGES, {"messages": results(), "tools": [{"type": "text_editor_20250728", "name": "edit"}]}),
        (RESPONSES, {"input": [USER, {"type": "additional_tools", "tools": [{"type": "function", "name": "f"}]}]}),
        (RESPONSES, {"input": [USER, {"type": "agent_message", "content": [{"type": "input_text", "text": "Hi"}]}]}),
    ],
    ids=str,
)
def test_these_reach_the_prompt(post, path, fields):
    usages = [post(path, **each, cache_salt=str(each))["usage"] for each in (fields, {"messages": results()})]
    longer, plain = (usage["input_tokens"] + usage.get("cache_read_input_tokens", 0) for usage in usages)
    assert longer > plain


@pytest.mark.parametrize(
    ("kind", "field", "result"),
    [
        ("shell", "action", {"output": [{"stdout": "a", "stderr": "", "outcome": {"type": "exit", "exit_code": 1}}]}),
        ("local_shell", "action", {"output": "a"}),
        ("apply_patch", "operation", {"status": "failed"}),
    ],
)
def test_tools_that_the_client_runs(scripted, kind, field, result):
    closing = {"logit_bias": dict.fromkeys(b'"]}', 50)}
    fields = {"model": "any", "tools": [{"type": kind}], "extra_body": closing, "max_output_tokens": 200}
    first = scripted.openai.responses.create(input="Go", tool_choice="required", parallel_tool_calls=False, **fields)
    (call,) = first.output
    assert call.type == f"{kind}_call" and getattr(call, field)
    history = [*ask("Go"), call, {"type": f"{kind}_call_output", "call_id": call.call_id, **result}]
    assert scripted.openai.responses.create(input=history, **fields).usage.input_tokens > first.usage.input_tokens + 40


@pytest.mark.parametrize("arguments", ['{"path": "a', "null", "", "[1]"])
def test_a_history_with_broken_arguments_goes_on(post, arguments):
    call = {"name": "read", "arguments": arguments}
    as_chat = [USER, {"role": "assistant", "tool_calls": [{"id": "c", "function": call}]}, *ask("No.", "tool")]
    assert text_of(post(CHAT, messages=as_chat)) == "Hello, world!"
    image = [{"type": "input_image", "image_url": "data:image/png;base64,AAAA"}]
    items = [USER, {"type": "function_call", **call}, {"type": "function_call_output", "output": image}]
    assert post(RESPONSES, input=items)["status"] == "completed"


def test_the_servers_own_call_and_a_thinking_part_can_be_sent_back(post):
    own = post(CHAT, tools=[tool("read")], **reciting("misnamed"))["choices"][0]["message"]
    thought = ask([{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "Hi."}], "assistant")
    assert own["tool_calls"]
    assert text_of(post(CHAT, messages=[USER, own, *ask("No.", "tool"), *thought, USER])) == "Hello, world!"


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "string", "pattern": r"^(?!\.)[a-z.]+@[a-z.]+$"},
        {"type": "object", "propertyNames": TEXT, "additionalProperties": TEXT},
        {"type": "array", "items": TEXT, "uniqueItems": True},
        {"type": "string", "format": "path"},
    ],
    ids=str,
)
def test_a_schema_that_cannot_be_compiled_is_enforced_in_part_unless_strict(post, scripted, schema):
    fields = {"tool_choice": "required", "parallel_tool_calls": False, "logit_bias": dict.fromkeys(b'"]}', 50)}
    reply = post(CHAT, tools=[tool("mail", first=SCHEMA, value=schema)], max_tokens=200, **fields)
    arguments = json.loads(reply["choices"][0]["message"]["tool_calls"][0]["function"]["arguments"])
    assert arguments["first"] == [1, 2]
    jsonschema.validate(arguments["value"], {"type": schema["type"]})
    status, reply = scripted.send(CHAT, {"messages": [USER], "tools": [tool("mail", True, value=schema)]})
    assert status == 400 and "mail" in reply["error"]["message"]
