"""The task that measures what splicing costs."""

import json
import random

import pytest

from hysparse.evals.cases import Outcome
from hysparse.evals.histories import CLEARED, make_history, source_files
from hysparse.evals.results import Sample, compare


def text_of(version):
    return "\n".join(message.content for message in version.conversation().messages)


@pytest.mark.parametrize("seed", range(20))
def test_every_answer_is_in_the_edited_history_and_no_stale_one_is(seed):
    history = make_history(random.Random(seed), source_files([]), 300)
    before, after = text_of(history.before), text_of(history.after)
    paths = [{result.path for result in version.results} for version in (history.before, history.after)]
    assert len(paths[0] - paths[1]) == len(paths[1] - paths[0]) == 1
    assert CLEARED in after and CLEARED not in before
    for quiz in history.quizzes:
        assert f" {quiz.answer}." in after and quiz.score(f" {quiz.answer}") == 1 and quiz.score(" 1") == 0
        if quiz.kind == "changed":
            assert quiz.stale in before and f" {quiz.stale}." not in after and f" {quiz.answer}." not in before
            assert quiz.score(f"{quiz.answer} or {quiz.stale}") == 0
        if quiz.kind == "kept":
            assert f" {quiz.answer}." in before


def test_the_difference_is_of_pairs():
    def samples(pairs):
        return [Sample(None, Outcome(warm, 1, 100, "", 25), Outcome(cold, 1, 100, "")) for warm, cold in pairs]

    # With a half added to each of the four counts: -4 / 100, give or take 1.96 * sqrt(9 - 16 / 100) / 100.
    row = compare("edits/all", 100, samples([(1, 1)] * 60 + [(0, 1)] * 6 + [(1, 0)] * 2 + [(0, 0)] * 30))
    assert (row.value, row.cold.value) == pytest.approx((6200 / 98, 6600 / 98))
    assert row.cold.difference_interval == pytest.approx((-9.83, 1.83), abs=0.01)
    assert row.cold.computed_share == 0.25
    low, high = compare("edits/all", 100, samples([(1, 1)] * 98)).cold.difference_interval
    assert low == -high < 0


def test_a_model_with_exact_reuse_loses_nothing(command):
    arguments = ["eval", "--task", "edits", "--lengths", "4k", "--samples", 3, "--device", "cpu"]
    rows = {row["task"]: row for row in command.json(*arguments)["results"]}
    assert rows["edits/all"]["samples"] == 3 and rows["edits/all"]["cold"]["difference"] == 0
    assert rows["edits/perplexity"]["cold"]["difference"] == pytest.approx(0, abs=0.1)


def test_an_ordinary_model_is_spliced_and_shown_beside_cold(command, model_copy, tmp_path):
    config = json.loads((model_copy / "config.json").read_text())
    config |= {"kv_bridge": {}, "mtp_boundary": None, "layer_types": ["full_attention"] * 2}
    (model_copy / "config.json").write_text(json.dumps(config))
    arguments = ["eval", "--task", "edits", "--model", model_copy, "--random-weights", "--samples", 2]
    arguments += ["--journal", tmp_path / "journal"]
    cold = command.json(*arguments)["results"][-1]["cold"]
    assert cold["difference"] != 0 and 0.05 < cold["computed_share"] < 0.5
    assert "difference" in command.output(*arguments, "--splice-tail", 8)
    # Only the warm half ran again.
    assert len((tmp_path / "journal").read_text().splitlines()) == 6 + 3


def test_it_runs_alone(refusal):
    assert "no other task" in refusal("eval", "--task", "edits,ruler-style")
