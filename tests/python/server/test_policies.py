"""A skipping policy, as clients and operators meet it."""

import pytest
from server_process import Server, ask, reshaped, wait_until
from test_lifecycle import document

from hysparse import Engine

SHAPE = {"layer_types": ["full_attention"] * 4, "residual_streams": 1}
# Two layers for every token, and a range that no prompt long enough to be judged is in.
POLICY = """
strategy: fixed
max_layers: 2
warmup_tokens: 2
exit_criteria: {decode: true}
fallback: {layer: 0, change: [50, 60]}
"""


def skipping_server(folder, *options):
    (folder / "policy.yaml").write_text(POLICY, encoding="utf-8")
    return Server(folder, *reshaped(folder, **SHAPE), "--policy", folder / "policy.yaml", *options)


def assert_skips_unless_asked(server, folder):
    def served(**extra):
        reply = server.complete("The port is", max_tokens=4, logprobs=0, extra_body={"ignore_eos": True, **extra})
        return pytest.approx(reply.choices[0].logprobs.token_logprobs, abs=1e-4)

    def alone(**options):
        with Engine(str(folder / "model"), device="cpu", random_weights=True, **options) as engine:
            return [token.logprob for token in engine.generate("The port is", max_tokens=4, ignore_eos=True).tokens]

    skipped, exact = served(), alone()
    assert alone(policy=folder / "policy.yaml") == skipped and exact != skipped
    assert exact == served(full_compute=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("skipping")


@pytest.fixture(scope="module")
def skipping(folder):
    with skipping_server(folder) as server:
        yield server


def test_full_compute_is_the_exact_model(skipping, folder):
    assert_skips_unless_asked(skipping, folder)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", {"messages": ask("Hi")}),
        ("/v1/completions", {"prompt": "Hi"}),
        ("/v1/responses", {"input": "Hi", "max_output_tokens": 2}),
        ("/v1/messages", {"messages": ask("Hi")}),
    ],
)
def test_every_protocol_can_ask_for_it(skipping, path, body):
    before = skipping.metric("fallbacks_total", reason="requested")
    for full_compute in (False, True):
        assert skipping.send(path, {**body, "max_tokens": 2, "full_compute": full_compute})[0] == 200
    assert skipping.metric("fallbacks_total", reason="requested") == before + 1


def test_depths_are_counted_only_under_a_policy(skipping, default):
    def counts():
        return [skipping.metric("token_layers_bucket", le=bound) for bound in ("1", "2")]

    before = counts()
    skipping.complete("Hi", max_tokens=21, extra_body={"ignore_eos": True})
    none, shallow = (after - earlier for after, earlier in zip(counts(), before, strict=True))
    assert none == 0 and 20 <= shallow <= 22
    assert skipping.metric("token_layers_sum") >= 2 * skipping.metric("token_layers_count") > 0
    assert default.metric("token_layers_count") == 0


def test_drift_is_logged_once(skipping):
    assert not skipping.metric("drifting") and "calibrate it again" not in skipping.log
    for seed in range(12):
        skipping.complete(document(seed, 100), max_tokens=1)
    wait_until(lambda: "calibrate it again" in skipping.log)
    assert skipping.log.count("calibrate it again") == skipping.metric("drifting") == 1
    assert skipping.metric("fallbacks_total", reason="out_of_range") == 12


def test_prefill_workers_are_refused(tmp_path):
    server = Server(tmp_path, "--policy", tmp_path / "policy.yaml", "--prefill-workers", 1)
    assert server.process.wait(60) == 1 and "--prefill-workers" in server.log and server.log.count("\n") == 1
