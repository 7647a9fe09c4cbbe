"""Waiting, hanging up, stopping and restarting, with the bundled model."""

import contextlib
import http.client
import itertools
import json
import random
import signal
import socket
import subprocess
import sys
import time

import anthropic
import openai
import psutil
import pytest
from server_process import KEY, Server, ask, reshaped, wait_until

ENDLESS = {"messages": ask("Go"), "ignore_eos": True, "max_tokens": 100_000}


def document(seed, length):
    return "".join(random.Random(seed).choices("abcdefgh ", k=length))


@contextlib.contextmanager
def pending(server, body):
    """A request whose client hangs up at the end of the block."""
    with contextlib.closing(http.client.HTTPConnection(server.url.removeprefix("http://"))) as connection:
        headers = {"x-api-key": KEY, "content-type": "application/json"}
        connection.request("POST", "/v1/chat/completions", json.dumps(body), headers)
        yield


@contextlib.contextmanager
def busy(server):
    wait_until(lambda: server.metric("running") + server.metric("waiting") == 0)
    with pending(server, ENDLESS):
        wait_until(lambda: server.metric("running") == 1)
        yield


def test_the_greeting(default, scripted):
    assert "Reuse: full" in default.log and "Tools: not in the chat template" in default.log
    assert "Reuse: prefixes only" in scripted.log and "Tools: Hermes JSON" in scripted.log
    assert f"contexts of 4,096 that fit at once: {scripted.metric('cache_capacity') // 4096:,.0f}\n" in scripted.log
    assert default.url.startswith("http://127.0.0.1:")


def test_models(default):
    assert [model.id for model in default.openai.models.list()] == ["needle-4m"]
    assert default.openai.models.retrieve("any/name").id == "any/name"
    assert [model.display_name for model in default.anthropic.models.list()] == ["needle-4m"]


def test_an_edit_near_the_start_keeps_the_rest_cached(default):
    text = document(1, 4000)
    default.chat([*ask("Today is Monday.", "system"), *ask(text)], max_tokens=1)
    usage = default.chat([*ask("Today is Wednesday.", "system"), *ask(text)], max_tokens=1).usage
    assert usage.prompt_tokens_details.cached_tokens > 3000


def test_a_model_with_only_windows_reuses_prefixes(tmp_path):
    with Server(tmp_path, *reshaped(tmp_path, layer_types=["sliding_attention"] * 2)) as server:
        assert "Reuse: prefixes only" in server.log
        fields, text = {"max_tokens": 1, "logprobs": 0}, document(1, 1000)
        server.complete(text[:-10], **fields)
        warm, cold = (server.complete(text, **fields, extra_body={"cache_salt": salt}) for salt in ("", "other"))
    assert [reply.usage.prompt_tokens_details.cached_tokens for reply in (warm, cold)] == [990, 0]
    assert warm.choices[0].logprobs.token_logprobs == pytest.approx(cold.choices[0].logprobs.token_logprobs, abs=1e-4)


def test_tools_with_a_template_that_has_none(default):
    tools = [{"type": "function", "function": {"name": "clock", "description": "x" * 100}}]
    reply = default.chat(ask("Time?"), tools=tools, tool_choice="required", parallel_tool_calls=False)
    (call,) = reply.choices[0].message.tool_calls
    assert (call.function.name, call.function.arguments) == ("clock", "{}") and reply.usage.prompt_tokens > 100
    history = [*ask("Time?"), reply.choices[0].message, {"role": "tool", "tool_call_id": call.id, "content": "9"}]
    added = '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call><tool_response>\n9\n</tool_response>'
    assert (
        default.chat(history, tools=tools, max_tokens=1).usage.prompt_tokens
        == reply.usage.prompt_tokens + len(added) + 4
    )


def test_counts_are_kept_and_prompts_are_not(default):
    before = default.metric("prompt_tokens_total")
    usage = default.chat(ask("confidential"), max_tokens=1).usage
    assert default.send("/v1/chat/completions", {"messages": "confidential"})[0] == 400
    wait_until(lambda: default.metric("requests_total", status="400"))
    assert default.metric("prompt_tokens_total") - before == usage.prompt_tokens
    assert "confidential" not in default.log and KEY not in default.log


def test_heartbeats_of_chat(default):
    with busy(default):
        stream = default.chat(ask("Hi"), max_tokens=2, stream=True)
        first, *beats = itertools.islice(stream, 4)
    assert first.choices[0].delta.role == "assistant"
    assert [beat.choices[0].delta.to_dict() for beat in beats] == [{}] * 3
    assert list(stream)[-1].choices[0].finish_reason


def test_heartbeats_of_responses(default):
    with contextlib.ExitStack() as stack:
        with busy(default):
            stream = stack.enter_context(default.openai.responses.stream(model="any", input="Hi", max_output_tokens=2))
            assert [next(stream).type for _ in range(5)] == ["response.created"] + ["response.in_progress"] * 4
        assert list(stream)[-1].response.usage.output_tokens


def test_heartbeats_of_messages(default):
    with busy(default):
        response = default.open("/v1/messages", {"messages": ask("Hi"), "max_tokens": 2, "stream": True})
        names = (line.split()[1] for line in response if line.startswith(b"event:"))
        assert list(itertools.islice(names, 3)) == [b"message_start", b"ping", b"ping"]
    rest = list(names)
    assert b"message_start" not in rest and rest[-2:] == [b"message_delta", b"message_stop"]


def test_a_full_queue(default):
    with busy(default), pending(default, ENDLESS):
        wait_until(lambda: default.metric("waiting") == 1)
        with pytest.raises(openai.RateLimitError):
            default.chat(ask("Hi"), stream=True)
        with pytest.raises(anthropic.RateLimitError, match="rate_limit_error"):
            default.anthropic.messages.create(model="any", messages=ask("Hi"), max_tokens=1)


@pytest.mark.parametrize("stream", [False, True])
def test_a_hang_up_stops_the_work_and_keeps_it_cached(default, stream):
    wait_until(lambda: default.metric("running") + default.metric("waiting") == 0)
    text, held = document(2 + stream, 300_000), default.metric("cache_tokens")
    with pending(default, {"messages": ask(text), "stream": stream}):
        wait_until(lambda: default.metric("cache_tokens") > held + 1000)
    wait_until(lambda: default.metric("running") == 0)
    assert default.metric("cache_tokens") < held + len(text)
    assert default.chat(ask(text[:600]), max_tokens=1).usage.prompt_tokens_details.cached_tokens > 500


def test_a_port_in_use_fails_in_one_line():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        command = [sys.executable, "-m", "hysparse", "serve", "--port", str(taken.getsockname()[1])]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 1 and "in use" in result.stderr and result.stderr.count("\n") == 1


def test_sigterm_drains(tmp_path):
    with Server(tmp_path) as server:
        stream = server.chat(ask("Go"), max_tokens=300, stream=True, extra_body={"ignore_eos": True})
        server.process.send_signal(signal.SIGTERM)
        assert list(stream)[-1].choices[0].finish_reason == "length"
        assert server.process.wait(60) == 0


def test_streams_that_outlast_the_drain_end_with_their_own_errors(tmp_path):
    endless = {"model": "any", "stream": True, "extra_body": {"ignore_eos": True}}
    with Server(tmp_path, "--drain-timeout", 0) as server:
        chat = server.openai.chat.completions.create(messages=ask("Go"), **endless)
        response = server.openai.responses.create(input="Go", **endless)
        message = server.anthropic.messages.create(messages=ask("Go"), max_tokens=100_000, **endless)
        server.process.send_signal(signal.SIGTERM)
        with pytest.raises(openai.APIError, match="shutting down"):
            list(chat)
        assert "shutting down" in list(response)[-1].response.error.message
        with pytest.raises(anthropic.APIStatusError, match="shutting down"):
            list(message)
        assert server.process.wait(60) == 0
        assert "Traceback" not in server.log


def stopped_during_a_save(server, cache, text):
    """Tries to freeze the server while one of this context's files is half written."""
    process, saved = psutil.Process(server.process.pid), set(cache.rglob("*.hysparse-context"))
    deadline = time.monotonic() + 60
    with pending(server, {"messages": ask(text), "max_tokens": 1}):
        while set(cache.rglob("*.hysparse-context")) <= saved:
            assert time.monotonic() < deadline, "nothing was saved"
            if any(cache.rglob("*.hysparse-partial")):
                process.suspend()
                wait_until(lambda: process.status() == psutil.STATUS_STOPPED)
                if any(cache.rglob("*.hysparse-partial")):
                    return True
                process.resume()
    return False


def test_a_kill_during_a_save_loses_no_earlier_context(tmp_path):
    cache, text = tmp_path / "cache", document(4, 3000)
    fields = {"max_tokens": 3, "logprobs": True, "extra_body": {"ignore_eos": True}}
    with Server(tmp_path, "--cache-dir", cache) as server:
        cold = server.chat(ask(text), **fields)
        wait_until(lambda: any(cache.rglob("*.hysparse-context")))
        assert any(stopped_during_a_save(server, cache, text + document(seed, 2000)) for seed in range(5, 25))
    with Server(tmp_path, "--cache-dir", cache) as server:
        warm = server.chat(ask(text), **fields)
    assert (cold.usage.prompt_tokens_details.cached_tokens, len(cold.choices[0].logprobs.content)) == (0, 3)
    assert warm.usage.prompt_tokens_details.cached_tokens >= len(text)
    for first, second in zip(cold.choices[0].logprobs.content, warm.choices[0].logprobs.content, strict=True):
        assert (second.token, second.logprob) == (first.token, pytest.approx(first.logprob, abs=1e-3))
