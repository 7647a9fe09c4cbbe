"""Bad requests get their protocol's own errors, and harm no other."""

import copy
import random
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest
from scripted_model import reciting
from server_process import ask

SCHEMA = {"type": "object", "properties": {"a": {"enum": ["x"]}}, "required": ["a"]}
TEXT = [{"type": "text", "text": "x"}]
COMMON = {"temperature": 1, "top_k": 3, "top_p": 0.5, "seed": 1, "logit_bias": {"1": 2}, "cache_salt": "s"}
GOOD = {
    "/v1/chat/completions": {
        "messages": [
            {"role": "assistant", "content": TEXT, "tool_calls": [{"function": {"name": "f", "arguments": "{}"}}]}
        ],
        "tools": [{"type": "function", "function": {"name": "f", "parameters": SCHEMA, "strict": True}}],
        "tool_choice": "auto",
        "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}},
        "chat_template_kwargs": {"enable_thinking": True},
        "max_tokens": 2,
    },
    "/v1/completions": {"prompt": [[1, 2], [3]], "n": 2, "echo": True, "logprobs": 1, "stop": ["x"], "max_tokens": 2},
    "/v1/responses": {
        "input": [{"role": "user", "content": TEXT}, {"type": "function_call", "name": "f", "arguments": "{}"}],
        "tools": [{"type": "namespace", "name": "n", "tools": [{"type": "function", "name": "f"}]}],
        "tool_choice": {"type": "function", "name": "n__f"},
        "max_output_tokens": 2,
    },
    "/v1/messages": {
        "system": TEXT,
        "messages": ask([{"type": "tool_result", "tool_use_id": "1", "content": TEXT}]),
        "tools": [{"name": "f", "input_schema": SCHEMA}],
        "tool_choice": {"type": "any"},
        "max_tokens": 2,
    },
}


def test_the_key(scripted):
    with pytest.raises(openai.AuthenticationError) as refusal:
        scripted.openai.with_options(api_key="wrong").models.list()
    assert refusal.value.code == "invalid_api_key"
    with pytest.raises(anthropic.AuthenticationError) as refusal:
        scripted.anthropic.with_options(api_key="wrong").models.list()
    assert refusal.value.body["error"]["type"] == "authentication_error"
    assert [scripted.send(path, body, key="")[0] for path, body in [*GOOD.items(), ("/metrics", None)]] == [401] * 5
    assert scripted.send("/health", key="") == (200, {"status": "ok"})


@pytest.mark.parametrize("path", GOOD)
@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        (b"{", 400, "not acceptable JSON"),
        (b"\xff", 400, "not acceptable JSON"),
        (b"[]", 400, "body"),
        (b'{"temperature": NaN}', 400, "not finite"),
        (b"[" * 65 + b"]" * 65, 400, "nested more than 64"),
        (b"[" * 500_000, 400, "nested more than 64"),
        (b" " * 1_000_001, 413, "larger than 1000000 bytes"),
    ],
    ids=["cut", "bytes", "list", "nan", "deep", "deeper", "large"],
)
def test_bad_bodies(scripted, path, body, status, words):
    client = scripted.anthropic if path == "/v1/messages" else scripted.openai
    with pytest.raises((openai.APIStatusError, anthropic.APIStatusError)) as refusal:
        client.post(scripted.url + path, cast_to=object, content=body)
    reply = refusal.value.response.json()
    assert refusal.value.status_code == status and words in reply["error"]["message"]
    assert reply.get("type") == ("error" if path == "/v1/messages" else None)


def test_a_large_body_of_unstated_length(scripted):
    with pytest.raises(openai.APIStatusError, match="larger than"):
        scripted.openai.post("/completions", cast_to=object, content=iter([b" " * 600_000] * 2))


@pytest.mark.parametrize(
    ("path", "change", "words"),
    [
        ("/v1/chat/completions", {"temperature": -1}, "temperature"),
        ("/v1/chat/completions", {"messages": ask([{"type": "image_url", "image_url": {}}])}, "only text"),
        ("/v1/chat/completions", {"tool_choice": {"type": "function", "function": {"name": "g"}}}, "not in tools"),
        ("/v1/completions", {"prompt": [10**6]}, "1000000"),
        ("/v1/completions", {"prompt": ["a"] * 100}, "at most 128"),
        ("/v1/messages", {"messages": ask([{"type": "image", "source": {}}])}, "only text"),
        ("/v1/chat/completions", {"messages": ask("x") * 20_000 + [{"role": "nobody"}]}, "messages.20000.role"),
        ("/v1/chat/completions", {"messages": [{}] * 40_000}, "at most 32768"),
        ("/v1/chat/completions", {"tools": [{}] * 2000}, "at most 1024"),
        ("/v1/chat/completions", {"messages": ask("a b " * 200_000)}, "too long"),
        ("/v1/completions", {"prompt": [-1] * 200_000}, "prompt.0"),
        ("/v1/completions", {"prompt": [[1] * 4000] * 8, "n": 1, "logprobs": 128}, "log-probabilities"),
    ],
)
def test_refusals_name_their_cause(scripted, path, change, words):
    status, reply = scripted.send(path, GOOD[path] | change)
    assert status == 400 and words in reply["error"]["message"]


def test_an_unknown_path(scripted):
    status, reply = scripted.send("/v1/embeddings", {})
    assert (status, reply["error"]["message"]) == (404, "Not Found")


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


def test_no_mistake_in_a_field_fails_the_server_or_another_request(scripted):
    generator = random.Random(4)
    wrong = [None, "", "x", "\ud800", -1, 0, 1e-300, 10**30, True, [], [[]], [None], {}, {"type": []}]
    requests = []
    for path, good in list(GOOD.items()) * 150:
        body = copy.deepcopy(good | COMMON)
        holder, key = generator.choice([each for each in places(body) if not str(each[1]).startswith("max_")])
        holder[key] = generator.choice(wrong)
        requests += [(path, body)]
    with ThreadPoolExecutor(4) as pool:
        replies = pool.map(lambda request: scripted.send(*request), requests)
        for _ in range(20):
            assert scripted.chat(ask("Hi"), **reciting("hello")).choices[0].message.content == "Hello, world!"
        failures = [
            (request, reply) for request, reply in zip(requests, replies, strict=True) if reply[0] not in (200, 400)
        ]
    assert not failures
    assert [scripted.send(path, good | COMMON)[0] for path, good in GOOD.items()] == [200] * 4
