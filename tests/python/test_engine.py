import concurrent.futures
import json
import random
import subprocess
import sys

import pytest

from hysparse import Engine, Error, Sampling
from hysparse.bench.haystack import Fact, hide

FACT = "The port for billing is 48213."
CHAT = [{"role": "user", "content": f"{FACT}\nWhat is the port for billing?"}]
END = 258


def ids(output):
    return [token.id for token in output.tokens]


def test_messages_and_their_ids_give_the_same_reply(needle):
    reply = needle.generate(CHAT)
    assert (reply.text, reply.finish_reason, ids(reply)) == (FACT, "stop", [*FACT.encode(), END])
    assert needle.generate([256, *CHAT[0]["content"].encode(), END, 257]).text == FACT


def test_facts_are_found_in_real_text_from_several_threads(needle):
    rng = random.Random(0)
    facts = [Fact.invent(rng) for _ in range(8)]
    text = hide(facts, 4096, rng)
    chats = [[{"role": "user", "content": f"{text}\n{fact.question}"}] for fact in facts]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(needle.generate, chats))
    assert [reply.text for reply in replies] == [fact.sentence for fact in facts]
    assert replies[-1].usage.cached_tokens > 3000


def test_a_stop_string_that_spans_tokens_is_cut_exactly(needle):
    reply = needle.generate(CHAT, stop=["48x", "ing is"])
    assert (reply.text, reply.finish_reason, reply.stop_string) == ("The port for bill", "stop", "ing is")
    assert reply.usage.completion_tokens == len(reply.tokens) == len("The port for billing is")


def test_a_partial_stop_string_is_flushed_at_the_length_limit(needle):
    reply = needle.generate(CHAT, stop="port of", max_tokens=8)
    assert (reply.text, reply.finish_reason) == ("The port", "length")


def test_a_stop_token_has_no_text(needle):
    reply = needle.generate(CHAT, stop_tokens=[ord("p")])
    assert (reply.text, reply.finish_reason, ids(reply)) == ("The ", "stop", list(b"The p"))


def test_masks_decide_each_token_and_characters_arrive_whole(needle):
    pieces = []
    with needle.stream(CHAT, masked=True) as stream:
        for token in [*"é日".encode(), END]:
            stream.allow((1 << token).to_bytes(36, "little"))
            pieces.append(next(output for output in stream if output.tokens).text)
    assert pieces == ["", "é", "", "", "日", ""]


def test_polling_times_out_and_cancelling_ends_the_stream(needle):
    stream = needle.stream(CHAT, masked=True)
    while output := stream.poll(0.2):
        assert not output.tokens
    assert not stream.finished
    stream.cancel()
    assert stream.result().finish_reason == "cancelled"


def test_extreme_sampling_settings(needle):
    assert needle.generate(CHAT, sampling=Sampling(temperature=1e-9, top_k=10**6)).text == FACT


def test_seeds_repeat_and_padding_is_never_sampled(needle):
    def sample(seed):
        sampling = Sampling(temperature=100, seed=seed, logit_bias={260: 1000})
        return ids(needle.generate(CHAT, sampling=sampling, max_tokens=40, ignore_eos=True))

    assert sample(0) == sample(0) != sample(-1)
    assert max(sample(0)) <= END


def test_generation_config_gives_the_defaults(model_copy):
    (model_copy / "generation_config.json").write_text(json.dumps({"do_sample": True, "temperature": 100.0}))
    with Engine(model_copy, device="cpu") as engine:
        assert engine.generate(CHAT, max_tokens=8, sampling=Sampling(seed=0)).text != FACT[:8]
        assert engine.generate(CHAT, sampling=Sampling(temperature=0)).text == FACT


@pytest.mark.parametrize(
    ("prompt", "settings"),
    [
        ([], {}),
        ([264], {}),
        ([-1], {}),
        ([2**40], {}),
        ([1.5], {}),
        ([1], {"max_tokens": 2**70}),
        ([1], {"sampling": Sampling(temperature=float("nan"))}),
        ([1], {"sampling": Sampling(top_p=2)}),
    ],
)
def test_bad_requests_are_refused(needle, prompt, settings):
    with pytest.raises(Error) as caught:
        needle.stream(prompt, **settings)
    assert caught.value.kind == "invalid_argument"


def test_errors_have_kinds():
    with pytest.raises(Error, match="auto, cpu, cuda, reference"):
        Engine("needle-4m", device="tpu")
    with Engine("needle-4m", max_context=16, device="cpu") as engine, pytest.raises(Error) as caught:
        engine.generate(CHAT)
    assert caught.value.kind == "context_length"
    with pytest.raises(Error, match="closed"):
        engine.generate([1])


def test_a_stream_keeps_its_engine_alive():
    assert Engine("needle-4m", device="cpu").stream(CHAT).result().text == FACT


def test_the_example_runs(checkout):
    lines = subprocess.check_output([sys.executable, checkout / "examples/stream.py"], text=True).splitlines()
    assert lines == [FACT, "The owner for search is platform.", "cancelled"]


def test_finishing_drops_tokens_that_were_not_read(needle):
    stream = needle.stream(CHAT, max_tokens=8)
    needle.generate(CHAT)  # outlasts the stream's request
    stream.finish()
    reply = stream.result()
    assert (reply.text, reply.tokens, reply.finish_reason) == ("", [], "stop")
