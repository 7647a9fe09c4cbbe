"""Real Ray processes. One server starts a Ray, and a second joins it."""

import ipaddress
import json
import re
import shutil
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import anthropic
import openai
import psutil
import pytest
import test_chat
import test_completions
import test_messages
import test_responses
from chat_templates import TEMPLATES
from scripted_model import write_model
from server_process import Server, ask, reshaped, wait_until
from test_chat import chat  # noqa: F401
from test_lifecycle import ENDLESS, document, pending
from test_messages import count, create  # noqa: F401
from test_policies import assert_skips_unless_asked, skipping_server
from test_responses import respond  # noqa: F401

from hysparse.options import BUNDLED_MODEL


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return shutil.copytree(BUNDLED_MODEL, tmp_path_factory.mktemp("cluster") / "model")


@pytest.fixture(scope="module")
def default(model):
    """Two replicas of the bundled model and two prefill workers, on a Ray of their own."""
    with Server(model.parent, "--model", model, "--replicas", 2, "--prefill-workers", 2, "--memory", "1GB") as server:
        yield server
        processes = psutil.Process(server.process.pid).children(recursive=True)
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(60) == 0
        wait_until(lambda: not any(map(alive, processes)))


@pytest.fixture(scope="module")
def joining(default):
    """The options of a server that joins the Ray of `default`."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # that Ray is on loopback
        yield ["--ray-address", re.search(r"Ray: (\S+)", default.log)[1]]


@pytest.fixture(scope="module")
def scripted(default, joining, tmp_path_factory):
    """The model that recites, which allows no pieces."""
    folder = write_model(tmp_path_factory.mktemp("scripted"), TEMPLATES["hermes"])
    options = ["--replicas", 2, "--prefill-workers", 1, "--memory", "64MB", *joining]
    with Server(folder, "--model", folder, *options) as server:
        yield server
        processes = workers(server, "Replica", default) + workers(server, "PrefillWorker", default)
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(60) == 0
        wait_until(lambda: not any(map(alive, processes)))
        assert len(processes) == 3
        # Ray's controller tells every server about all of them, and another test's is meant to fail.
        assert "Traceback" not in re.sub(r".*\(ServeController .*", "", server.log)
        assert not re.search(rf"Exception in .*-{server.url.rpartition(':')[2]}'", server.log)


def alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE


def titles(server):
    found = {}
    for process in psutil.Process(server.process.pid).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            found[process] = " ".join(process.cmdline())
    return found


def workers(server, kind, owner_of_ray=None):
    name = f"-{server.url.rpartition(':')[2]}:{kind}"
    return [process for process, title in titles(owner_of_ray or server).items() if name in title]


def whole(server):
    wait_until(lambda: (server.metric("replicas"), server.metric("prefill_workers")) == (2, 2))


def busiest(processes):
    """Waits until one of them is clearly computing."""
    start = {process: process.cpu_times().user for process in processes}
    return wait_until(lambda: next((each for each in processes if each.cpu_times().user > start[each] + 0.3), None))


def complete(server, text, **fields):
    return server.complete(text, **{"max_tokens": 4, "logprobs": 1, "extra_body": {"ignore_eos": True}} | fields)


def assert_as_alone(reply, engine, text):
    """Only the start is compared: a long greedy reply meets a near-tie sooner or later."""
    expected = engine.generate(text, max_tokens=4, ignore_eos=True)
    assert reply.choices[0].text.startswith(expected.text.rstrip("\ufffd"))
    logprobs = reply.choices[0].logprobs.token_logprobs
    assert len(logprobs) == reply.usage.completion_tokens
    assert logprobs[:4] == pytest.approx([token.logprob for token in expected.tokens], abs=1e-3)


def suite(module):
    tests = {name: staticmethod(test) for name, test in vars(module).items() if name.startswith("test_")}
    return type(module.__name__, (), tests)


TestChat, TestCompletions = suite(test_chat), suite(test_completions)
TestMessages, TestResponses = suite(test_messages), suite(test_responses)


def test_a_model_without_pieces_is_prefilled_whole(scripted):
    before = scripted.metric("received_tokens")
    usage = scripted.complete(document(0, 3000), max_tokens=1).usage
    assert scripted.metric("received_tokens") - before == usage.prompt_tokens


def refusal(folder, *options):
    server = Server(folder, *options)
    assert server.process.wait(300) == 1
    return server.log.splitlines()[-1]


def test_a_closed_port_is_refused(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        line = refusal(tmp_path, "--ray-address", f"127.0.0.1:{closed.getsockname()[1]}")
    assert line.startswith("hysparse: cannot join Ray") and "refused" in line


def test_a_worker_that_cannot_start_says_why(joining, tmp_path):
    line = refusal(tmp_path, *joining, "--memory", 1)
    assert line.startswith("hysparse: a worker did not start: out of memory")


def test_a_replica_serves_a_recurrent_model_and_finds_its_snapshots(joining, checkout, tmp_path):
    config = json.loads((checkout / "tests/data/families/qwen3.5-moe/config.json").read_bytes()) | {"vocab_size": 264}
    options = ["--replicas", 1, "--memory", "64MB", *joining]
    with Server(tmp_path, *reshaped(tmp_path, **config, layer_types=None), *options) as server:
        for prompt in [*range(200)], [*range(200, 0, -1)]:
            complete(server, prompt)
            assert complete(server, [*prompt, 1, 2]).usage.prompt_tokens_details.cached_tokens >= 199
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(60) == 0


def test_a_replica_follows_a_policy(joining, tmp_path):
    with skipping_server(tmp_path, *joining, "--memory", "64MB") as server:
        assert_skips_unless_asked(server, tmp_path)
        assert server.metric("fallbacks_total", reason="requested") == 1 and server.metric("token_layers_count") > 0
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(60) == 0


def test_ray_stays_on_this_machine(default):
    complete(default, document(1, 3000))
    processes = titles(default)
    sockets = [each for process in processes for each in process.net_connections("inet")]
    sockets += psutil.Process(default.process.pid).net_connections("inet")
    assert sum(each.status == psutil.CONN_LISTEN for each in sockets) > 8
    for host in {address.ip for each in sockets for address in (each.laddr, each.raddr) if address}:
        assert ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback, sockets
    assert not any("dashboard.py" in title for title in processes.values())


def test_prefill_workers_hold_less_of_the_model(default):
    replica, prefill = map(float, re.findall(r"([\d.]+) MB of weights", default.log))
    assert prefill < replica / 2


@pytest.mark.parametrize(("length", "remote"), [(500, False), (1500, True), (9000, True)])
def test_here_elsewhere_or_in_pieces_the_answer_is_one_engines(default, needle, length, remote):
    text, before = document(length, length), default.metric("received_tokens")
    reply = complete(default, text)
    cached = reply.usage.prompt_tokens_details.cached_tokens
    assert_as_alone(reply, needle, text)
    assert default.metric("received_tokens") - before == remote * (length - cached)
    assert cached < 10


def test_edited_contexts_return_to_their_replicas(default, needle):
    texts = [document(seed, 3000) for seed in range(10, 14)]
    for text in texts:
        complete(default, text)
    before = default.metric("received_tokens")
    for index in (3, 0, 1, 2):
        text = f"Edit {index}." + texts[index][100:] + document(20 + index, 1500)
        reply = complete(default, text)
        assert_as_alone(reply, needle, text)
        assert reply.usage.prompt_tokens_details.cached_tokens > 2000
    assert 4 * 1490 < default.metric("received_tokens") - before < 4 * 1600


def test_a_hang_up_stops_the_work(default):
    for body in (ENDLESS, {"messages": ask(document(2, 500_000))}):
        before = default.metric("received_tokens")
        with pending(default, body):
            wait_until(lambda: default.metric("running") == 1)
        wait_until(lambda: default.metric("running") == 0)
        assert default.metric("received_tokens") - before < 400_000


def test_a_prefill_worker_dies(default, needle):
    text, before = document(3, 50_000), default.metric("received_tokens")
    with ThreadPoolExecutor() as threads:
        reply = threads.submit(complete, default, text)
        busiest(workers(default, "PrefillWorker")).kill()
        assert_as_alone(reply.result(), needle, text)
    assert default.metric("lost_pieces") >= 1
    assert default.metric("received_tokens") - before > len(text) - 10, "the other worker took over"
    whole(default)


def test_a_replica_dies_before_its_reply_is_sent(default, needle):
    with ThreadPoolExecutor() as threads:
        reply = threads.submit(complete, default, "Go", max_tokens=3000)
        wait_until(lambda: default.metric("running") == 1)
        busiest(workers(default, "Replica")).kill()
        assert_as_alone(reply.result(), needle, "Go")
    assert default.metric("retries") == 1
    whole(default)


def test_streams_whose_replicas_die_end_with_their_own_errors(default):
    endless = {"model": "any", "stream": True, "extra_body": {"ignore_eos": True, "logit_bias": {97: 100}}}
    chunks = default.openai.chat.completions.create(messages=ask("Go"), **endless)
    response = default.openai.responses.create(input="Go", **endless)
    message = default.anthropic.messages.create(messages=ask("Go"), max_tokens=100_000, **endless)
    next(chunk for chunk in chunks if chunk.choices[0].delta.content)
    next(event for event in response if event.type == "response.output_text.delta")
    next(event for event in message if event.type == "content_block_delta")
    for process in workers(default, "Replica"):
        process.kill()
    with pytest.raises(openai.APIError, match="has failed"):
        list(chunks)
    assert "has failed" in list(response)[-1].response.error.message
    with pytest.raises(anthropic.APIStatusError, match="has failed"):
        list(message)
    assert complete(default, "It waits for a new replica.").usage.completion_tokens == 4
    whole(default)


def test_pages_of_other_weights_are_refused(default, needle, model):
    """The checkpoint is replaced while the server runs, and the prefill workers restart with the new one."""
    weights = model / "model.safetensors"
    changed = bytearray(weights.read_bytes())
    changed[-2] ^= 1
    (model / "changed").write_bytes(changed)
    (model / "changed").replace(weights)
    for process in workers(default, "PrefillWorker"):
        process.kill()
    text, before = document(4, 1500), default.metric("received_tokens")
    wait_until(lambda: default.metric("prefill_workers"))
    assert_as_alone(complete(default, text), needle, text)
    assert (default.metric("refused_pieces"), default.metric("received_tokens")) == (1, before)
    wait_until(lambda: "other weights or settings" in default.log)
