"""What the server says of its work: timings, progress, the log, and settings for agents."""

import json
import logging
import re
import shlex
from array import array

import pytest
import tomllib
from server_process import KEY, Server, ask, wait_until
from test_lifecycle import document, pending

from hysparse.server import activity, agents
from hysparse.server.events import Progress
from hysparse.server.service import Order


def test_every_protocol_has_timings(default):
    asked = {"model": "any", "extra_body": {"ignore_eos": True, "cache_salt": "timings"}}
    replies = [
        default.openai.chat.completions.create(messages=ask("Hi"), max_tokens=3, **asked),
        default.openai.completions.create(prompt="Hi", max_tokens=3, **asked),
        default.openai.responses.create(input="Hi", max_output_tokens=3, **asked),
        default.anthropic.messages.create(messages=ask("Hi"), max_tokens=3, **asked),
        list(default.openai.chat.completions.create(messages=ask("Hi"), max_tokens=3, stream=True, **asked))[-1],
    ]
    for timings in (reply.timings for reply in replies):
        assert timings["predicted_n"] == 3
        assert timings["predicted_per_second"] == pytest.approx(2000 / timings["predicted_ms"])
    assert (replies[0].timings["cache_n"], replies[0].timings["prompt_n"]) == (0, replies[0].usage.prompt_tokens)
    assert replies[2].timings["cache_n"] == replies[0].usage.prompt_tokens
    wait_until(lambda: default.metric("decode_seconds_count") >= 4)


def test_progress_shows_where_an_edit_was_computed(default):
    text = document(40, 9000)
    default.chat(ask(text), max_tokens=1)
    edited = ask(text[:3000] + "EDIT" + text[3000:])
    chunks = default.chat(edited, max_tokens=1, stream=True, extra_body={"return_progress": True})
    reports = [chunk.prompt_progress for chunk in chunks if hasattr(chunk, "prompt_progress")]
    before, after = reports[0]["reused"]
    assert before == [0, 3001, "exact"] and 3001 < after[0] < 6000 and after[1] == reports[0]["total"]
    assert reports[-1]["processed"] == reports[-1]["total"]
    newest = wait_until(lambda: (it := default.send("/activity")[1]["requests"][0])["state"] == "done" and it)
    assert (newest["departure"], newest["turn"], newest["turns"]) == (3001, 1, 2)
    assert text[:20] not in json.dumps(newest)


def test_a_hang_up_is_logged_with_what_was_done(default):
    with pending(default, {"messages": ask(document(41, 300_000))}):
        wait_until(lambda: default.send("/activity")[1]["requests"][0]["timings"]["prompt_n"] > 1000)
    lines = wait_until(lambda: re.findall(r" 499 in .*: 30000\d prompt tokens, \d+ cached; read (\d+) in", default.log))
    assert any(1000 < int(read) < 300_000 for read in lines)


def test_a_long_prefill_is_logged_as_it_goes(monkeypatch, caplog):
    monkeypatch.setattr(activity, "_LOG_SECONDS", -1)
    log, order = activity.Activity(None), Order(array("i", range(900)), None, None)
    progress = Progress(900, 100, reused=((0, 100, "exact"),), position=300, prefill_seconds=4)
    with caplog.at_level(logging.INFO):
        log.update(log.begin("", "/path", "", order), order, progress)
    assert caplog.messages == ["/path has read 200 of 800 new tokens (25%), at 50 tokens/s"]


def test_only_the_first_key_sees_others_requests(tmp_path):
    with Server(tmp_path, "--threads", 1, keys=(KEY, "second")) as server:
        for key in (KEY, "second"):
            server.send("/v1/completions", {"prompt": "Hi", "max_tokens": 1}, key)
        assert [len(server.send("/activity", key=key)[1]["requests"]) for key in (KEY, "second")] == [2, 1]
        assert server.send("/activity", key="wrong")[0] == 401


def test_tokenize_gives_what_a_request_reads(scripted):
    _, text = scripted.send("/tokenize", {"prompt": "é<|end|>", "return_token_strs": True})
    assert text == {"count": 3, "max_model_len": 4096, "tokens": [195, 169, 258], "token_strs": ["Ã", "©", "<|end|>"]}
    assert scripted.send("/detokenize", {"tokens": text["tokens"]})[1] == {"prompt": "é<|end|>"}
    _, chat = scripted.send("/tokenize", {"messages": ask("Hi <|end|>")})
    assert chat["count"] == scripted.chat(ask("Hi <|end|>"), max_tokens=1).usage.prompt_tokens
    for path, body in [("/tokenize", {}), ("/tokenize", b"[]"), ("/detokenize", {"tokens": [9999]})]:
        assert scripted.send(path, body)[0] == 400


def test_agents_are_told_the_real_context(scripted, default):
    assert "CLAUDE_CODE_MAX_CONTEXT_TOKENS=4096" in scripted.log and "model_context_window=4096" in scripted.log
    context = default.send("/v1/models")[1]["data"][0]["max_input_tokens"]
    assert context > 272_000 and "model_catalog_json" in default.log
    assert default.send("/codex-models.json")[1]["models"][0]["max_context_window"] == context
    words = {name: shlex.split(line) for name, line in agents.commands("http://[::1]:9", 8192, True).items()}
    provider = next(word for word in words["Codex"] if word.startswith("model_providers"))
    assert tomllib.loads(provider)["model_providers"]["hysparse"]["base_url"] == "http://[::1]:9/v1"
    config = json.loads(words["OpenCode"][0].partition("=")[2])
    assert config["provider"]["hysparse"]["models"]["local"]["limit"] == {"context": 8192, "output": 1024}
