"""Real weights from the Hub, against what Transformers computed from them in f32."""

import json
import math
from pathlib import Path

import pytest

import hysparse

RECORD = json.loads((Path(__file__).parents[1] / "data" / "real" / "smollm2.json").read_text())


@pytest.fixture(scope="module")
def engine():
    with hysparse.Engine(RECORD["model"], device="cpu", dtype="f32") as engine:
        yield engine


def perplexity(engine):
    scored = engine.generate(RECORD["text"], max_tokens=1, prompt_logprobs=True).prompt_logprobs
    return math.exp(-sum(token.logprob for token in scored) / len(scored))


def test_chat_has_the_same_ids(engine):
    assert list(engine.tokenizer.encode_chat(RECORD["messages"])) == RECORD["prompt"]


def test_greedy_reply_is_the_same(engine):
    output = engine.generate(RECORD["messages"], max_tokens=64, sampling=hysparse.Sampling(temperature=0))
    assert [token.id for token in output.tokens] == RECORD["continuation"]
    assert output.text == RECORD["reply"]


def test_perplexity_is_the_same(engine):
    assert perplexity(engine) == pytest.approx(RECORD["perplexity"], rel=1e-3)
