"""A skipping policy, as clients and operators meet it."""

import pytest
from server_process import Server, ask, reshaped, wait_until
from test_lifecycle import document

SHAPE = {"layer_types": ["full_attention"] * 4, "residual_streams": 1}
# Two layers for every token, and a range that no prompt long enough to be judged is in.
POLICY = """
strategy: fixed
max_layers: 2
warmup_tokens: 2
exit_criteria: {decode: true}
fallback: {layer: 0, change: [50, 60]}
"""


@pytest.fixture(scope="module")
def skipping(tmp_path_factory):
    folder = tmp_path_factory.mktemp("skipping")
    (folder / "policy.yaml").write_text(POLICY, encoding="utf-8")
    with Server(folder, *reshaped(folder, **SHAPE), "--policy", folder / "policy.yaml") as server:
        yield server


def test_full_compute_is_the_exact_model(skipping, tmp_path):
    def logprobs(server, **extra):
        reply = server.complete("The port is", max_tokens=4, logprobs=0, extra_body={"ignore_eos": True, **extra})
        return reply.choices[0].logprobs.token_logprobs

    with Server(tmp_path, *reshaped(tmp_path, **SHAPE)) as plain:
        exact = pytest.approx(logprobs(plain), abs=1e-4)
    assert logprobs(skipping) != exact
    assert logprobs(skipping, full_compute=True) == exact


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
