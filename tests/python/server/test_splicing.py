"""`--reuse splice`, as clients see it."""

import pytest
from server_process import Server, ask, reshaped, wait_until

ORDINARY = {"layer_types": ["full_attention"] * 2, "global_rope_theta": 10000}
RESULT = " ".join(f"line {number}" for number in range(150))


def history(first):
    return [*ask(first), *ask("Go on.", "assistant"), *ask(RESULT)]


@pytest.fixture(scope="module")
def splicing(tmp_path_factory):
    folder = tmp_path_factory.mktemp("splicing")
    with Server(folder, *reshaped(folder, **ORDINARY), "--reuse", "splice", "--repair", "off") as server:
        yield server


def chat(server, messages, **fields):
    details = server.chat(messages, max_tokens=1, extra_body=fields).usage.prompt_tokens_details
    return details.cached_tokens, details.spliced_tokens


def responses(server, messages, **fields):
    reply = server.openai.responses.create(model="any", input=messages, max_output_tokens=1, extra_body=fields)
    return reply.usage.input_tokens_details.cached_tokens, reply.usage.input_tokens_details.spliced_tokens


def anthropic(server, messages, **fields):
    usage = server.anthropic.messages.create(model="any", messages=messages, max_tokens=1, extra_body=fields).usage
    return usage.cache_read_input_tokens, usage.spliced_tokens


@pytest.mark.parametrize("send", [chat, responses, anthropic])
def test_each_protocol_counts_spliced_tokens_among_the_cached(splicing, send):
    before = splicing.metric("spliced_tokens_total")
    assert send(splicing, history("A long result. " * 20), cache_salt=send.__name__) == (0, 0)
    cached, spliced = send(splicing, history("Cleared."), cache_salt=send.__name__)
    assert cached >= spliced > len(RESULT) - 100
    assert send(splicing, history("Cleared."), cache_salt=send.__name__, full_compute=True) == (cached - spliced, 0)
    wait_until(lambda: splicing.metric("spliced_tokens_total") == before + spliced)
    assert f"({spliced} spliced)" in splicing.log and "Reuse: splice" in splicing.log


def test_an_idle_server_repairs_what_it_spliced(tmp_path):
    with Server(tmp_path, *reshaped(tmp_path, **ORDINARY), "--reuse", "splice") as server:
        chat(server, history("A long result. " * 20))
        assert chat(server, history("Cleared."))[1] > 0
        wait_until(lambda: server.metric("awaiting_repair") == 0)
        cached, spliced = chat(server, history("Cleared."), full_compute=True)
        assert cached > len(RESULT) and spliced == 0


def test_without_the_option_the_log_mentions_it_once(tmp_path):
    with Server(tmp_path, *reshaped(tmp_path, **ORDINARY)) as server:
        chat(server, history("A long result. " * 20))
        assert "--reuse splice" not in server.log
        for first in ("Cleared.", "Dropped.", "Gone."):
            assert chat(server, history(first))[1] == 0
        assert server.log.count("--reuse splice") == 1
