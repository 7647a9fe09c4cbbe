"""Web pages cannot use the server, and keys do not share a cache."""

import pytest
from server_process import KEY, Server, ask

CHAT, BODY = "/v1/chat/completions", {"messages": ask("Hi"), "max_tokens": 1}
PAGE = "https://app.example"
SECRET = "The key for a is 7. " * 40


def cached(server, key, **fields):
    status, reply = server.send(CHAT, BODY | {"messages": ask(SECRET)} | fields, key)
    assert status == 200
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return tmp_path_factory.mktemp("saved")


@pytest.fixture(scope="module")
def proxied(command, saved):
    command.output("run", SECRET, "--max-tokens", 1, "--cache-dir", saved / "cache")
    options = ["--allow-origin", PAGE + "/", "--allow-host", "llm.example", "--cache-dir", saved / "cache"]
    with Server(saved, *options, "--memory", "200MB", keys=[KEY, "second", "third"]) as server:
        yield server


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"origin": PAGE}, 403),
        ({"origin": "null"}, 403),
        ({"origin": "http://localhost:1"}, 403),
        ({"host": "rebound.example:8000"}, 403),
        ({"host": "127.0.0.1.example"}, 403),
        ({"host": "rebound.example", "origin": "http://rebound.example"}, 403),
        ({"content-type": "text/plain"}, 415),
        ({"content-type": "text/plain; application/json"}, 415),
        ({"content-type": "application/x-www-form-urlencoded"}, 415),
        ({"content-type": "Application/JSON; charset=utf-8"}, 200),
        ({"host": "localhost:9"}, 200),
        ({"host": "[::1]:9"}, 200),
    ],
    ids=str,
)
def test_what_a_foreign_page_can_send_is_refused(scripted, headers, status):
    assert scripted.send(CHAT, BODY, **headers)[0] == status


def test_a_page_and_a_proxy_can_be_let_in(proxied):
    asking = {"access-control-request-method": "POST", "access-control-request-headers": "authorization, x-other"}
    with proxied.open(CHAT, key="", method="OPTIONS", origin=PAGE, **asking) as preflight:
        assert (preflight.status, preflight.headers["access-control-allow-origin"]) == (200, PAGE)
        assert "x-other" in preflight.headers["access-control-allow-headers"]
    with proxied.open(CHAT, BODY, origin=PAGE, host="llm.example") as reply:
        assert (reply.status, reply.headers["access-control-allow-origin"]) == (200, PAGE)
    assert proxied.send(CHAT, BODY, origin=PAGE + ".net")[0] == proxied.send(CHAT, BODY, host="b.example")[0] == 403


def test_each_key_has_its_own_cache_and_the_first_has_what_was_saved(proxied):
    assert [cached(proxied, key) for key in ("second", "third")] == [0, 0]
    assert cached(proxied, KEY) > 600 and cached(proxied, "second") > 600
    assert proxied.send(CHAT, BODY, "fourth")[0] == 401


def test_offered_keys_keep_caches_apart_where_none_is_required(tmp_path):
    with Server(tmp_path, "--memory", "200MB", keys=[]) as server:
        assert [cached(server, key) for key in ("a", "b", "")] == [0, 0, 0]
        assert cached(server, "a") > 600 and cached(server, "") > 600


def test_an_empty_key_is_refused(refusal, monkeypatch):
    assert "empty" in refusal("serve", "--api-key", "")
    monkeypatch.setenv("HYSPARSE_API_KEY", "")
    assert "empty" in refusal("serve")
