import json
import math

import pytest
import tokenizers

from hysparse import Tokenizer
from hysparse.evals.cases import Settings
from hysparse.evals.journal import Journal
from hysparse.evals.models import LocalModel, Model
from hysparse.evals.run import run_tasks
from hysparse.options import BUNDLED_MODEL


def evaluate(task, model, path, **settings):
    return run_tasks([task], model, Settings(data=[path], **settings), Journal(None), 2, lambda: None)


class Formula(Model):
    """Gives a token the log-probability that a function gives it and the tokens before it."""

    name, identity, raw, tokenizer = "formula", "formula", False, None

    def __init__(self, folder, logprob):
        self.tokenizer, self._logprob = Tokenizer(folder), logprob

    def reply(self, question, max_tokens):
        raise NotImplementedError

    def logprobs(self, ids):
        return [self._logprob(ids[position], ids[:position]) for position in range(1, len(ids))]


def test_perplexity_is_that_of_transformers(command, checkout, tmp_path):
    record = json.loads((checkout / "tests/data/real/smollm2.json").read_text())
    (tmp_path / "text.txt").write_text(record["text"], encoding="utf-8")
    arguments = ["--model", record["model"], "--device", "cpu", "--task", "perplexity", "--data", tmp_path / "text.txt"]
    (row,) = command.json("eval", *arguments)["results"]
    assert row["value"] == pytest.approx(record["perplexity"], rel=1e-3)


def test_documents_are_cut_into_pieces_of_each_length(tmp_path):
    (tmp_path / "texts.jsonl").write_text('{"text": "abcdefghij"}\n{"text": "k"}\n{"text": "lm"}\n')
    model = Formula(BUNDLED_MODEL, lambda token, before: -len(before))
    short, long = evaluate("perplexity", model, tmp_path / "texts.jsonl", lengths=[4, 16])
    assert (short.samples, short.scored_tokens, long.samples, long.scored_tokens) == (4, 8, 2, 10)
    assert [math.log(row.value) for row in (short, long)] == pytest.approx([(6 + 6 + 1 + 1) / 8, (45 + 1) / 10])


def test_only_the_end_is_scored_if_asked(needle, tmp_path):
    (tmp_path / "text.txt").write_text("abcdefghij")
    (row,) = evaluate("perplexity", LocalModel(needle), tmp_path / "text.txt", score_last=3)
    scored = needle.generate("abcdefghij", max_tokens=0, prompt_logprobs=True).prompt_logprobs
    assert row.scored_tokens == 3
    assert math.log(row.value) == pytest.approx(-sum(token.logprob for token in scored[-3:]) / 3, rel=1e-4)


def test_agentppl_scores_only_the_assistant(needle, tmp_path):
    turns = [("user", "Look."), ("assistant", "Here."), ("tool", "12345"), ("assistant", "Done"), ("user", "Thanks")]
    messages = [{"role": role, "content": content} for role, content in turns]
    (tmp_path / "trace.jsonl").write_text(json.dumps({"messages": messages}))
    # A turn is its role's token, a token for each byte, and an end token.
    first, second = [*range(8, 14)], [*range(22, 27)]
    scored = needle.generate(messages, max_tokens=0, prompt_logprobs=True).prompt_logprobs
    rows = evaluate("agentppl", LocalModel(needle), tmp_path / "trace.jsonl", lengths=[24, 64])
    for row, positions in zip(rows, [first + second[:2], first + second], strict=True):
        assert row.scored_tokens == len(positions)
        loss = -sum(scored[position - 1].logprob for position in positions) / len(positions)
        assert math.log(row.value) == pytest.approx(loss, rel=1e-4)


def test_longppl_scores_what_the_evaluator_needs_a_long_context_for(tmp_path):
    words = ["far", "hard", "slight", "near", "a"]
    by_words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "a"))
    by_words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    by_words.save(str(tmp_path / "tokenizer.json"))
    # Of a word that is new, and of one that was seen. "hard" stays unlikely, and "slight" gains too little.
    logprobs = {"far": (-9, -1), "hard": (-9, -3), "slight": (-2.5, -1), "near": (-9, -1), "a": (-1, -1)}
    evaluator = Formula(tmp_path, lambda token, before: logprobs[words[token]][token in before])
    text = "far hard slight " + "a " * 12 + "near a near hard slight far a"
    (tmp_path / "text.txt").write_text(text)

    model = Formula(BUNDLED_MODEL, lambda token, before: -len(before) / 10)
    (row,) = evaluate("longppl", model, tmp_path / "text.txt", evaluator=evaluator, short_context=8)
    assert row.scored_tokens == len("far")
    assert math.log(row.value) == pytest.approx((text.rindex("far") + 1) / 10)
