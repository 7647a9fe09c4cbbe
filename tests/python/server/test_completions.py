"""OpenAI's completions, as lm-evaluation-harness uses them."""

import pytest
from scripted_model import IDS, reciting

from hysparse import Engine

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the SDK's opinion of this endpoint

HELLO = [IDS["Hel"], IDS["lo, "]]


def test_batches_of_text_and_of_ids(scripted):
    assert [choice.text for choice in scripted.complete(["a", "b"], **reciting("hello")).choices] == [
        "Hello, world!"
    ] * 2
    assert scripted.complete(HELLO).choices[0].text == "world!"
    reply = scripted.complete([HELLO, [IDS["wor"]]], n=2)
    assert [(choice.index, choice.text) for choice in reply.choices] == list(enumerate(["world!"] * 2 + ["ld!"] * 2))
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (3, 10)


def test_a_streamed_batch(scripted):
    body = {"prompt": [HELLO, [IDS["wor"]]], "stream": True, "echo": True, "stream_options": {"include_usage": True}}
    lenient = scripted.openai.with_options(_extra_kwargs={"_strict_response_validation": False})
    *chunks, last = lenient.completions.create(model="any", **body)  # the SDK's type has no null finish reason
    texts = ["".join(chunk.choices[0].text for chunk in chunks if chunk.choices[0].index == index) for index in (0, 1)]
    assert texts == ["Hello, world!", "world!"]
    assert (last.choices, last.usage.completion_tokens) == ([], 5)


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_an_echo_scores_every_token_even_a_final_stop(scripted, max_tokens):
    prompt = [*HELLO, IDS["ld!"]]
    _, reply = scripted.send(
        "/v1/completions", {"prompt": prompt, "echo": True, "logprobs": 1, "max_tokens": max_tokens}
    )
    (choice,) = reply["choices"]
    scores = choice["logprobs"]
    assert choice["text"] == "Hello, ld!"
    assert scores["tokens"] == ["Hel", "lo, ", "ld!", "<|end|>"][: 3 + max_tokens]
    assert scores["text_offset"][:3] == [0, 3, 7]
    assert scores["token_logprobs"][:3] == [None, pytest.approx(0, abs=1e-3), pytest.approx(-200, abs=0.5)]
    assert scores["top_logprobs"][0] is None and list(scores["top_logprobs"][2]) == ["wor", "ld!"]


def test_an_echo_of_a_cached_prompt_matches_a_cold_run(default):
    prompt = "The code of the red door is 4172. " * 6
    with Engine("needle-4m", device="cpu", reuse="off", memory=1 << 26) as engine:
        cold = [token.logprob for token in engine.generate(prompt, max_tokens=1, prompt_logprobs=True).prompt_logprobs]
    default.complete(prompt, max_tokens=1)
    _, reply = default.send("/v1/completions", {"prompt": prompt, "echo": True, "logprobs": 0, "max_tokens": 1})
    assert reply["choices"][0]["logprobs"]["token_logprobs"][1:-1] == pytest.approx(cold, abs=1e-3)


def test_a_lone_surrogate_becomes_the_replacement_character(scripted):
    _, reply = scripted.send("/v1/completions", rb'{"prompt": "a\ud83d \ud83d\ude00", "echo": true, "max_tokens": 0}')
    assert reply["choices"][0]["text"] == "a\ufffd \U0001f600"


def test_a_body_from_a_file_may_have_a_byte_order_mark(scripted):
    assert scripted.send("/v1/completions", '{"prompt": "Hi",\r\n"max_tokens": 1}\r\n'.encode("utf-8-sig"))[0] == 200
