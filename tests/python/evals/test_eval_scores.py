"""Scores and intervals, against values worked by hand."""

import math

import pytest

from hysparse.evals import questions, ruler_v2
from hysparse.evals.cases import Outcome
from hysparse.evals.models import without_reasoning
from hysparse.evals.results import Sample, summarize


def test_ruler_counts_answers_in_any_case():
    assert questions.share_found("It is ABC or 12.", ["abc", "12", "xyz", "21"]) == 0.5
    assert questions.any_found("in Paris", ["paris", "France"]) == 1
    assert questions.any_found("in Rome", ["paris", "France"]) == 0


@pytest.mark.parametrize(
    ("reply", "score"), [("K1abcd", 1), ("K1abxd", 2 * 3 / 8), ("K1ab", 2 * 2 / 6), ("abcd", 0), (" K1abcd", 0)]
)
def test_mrcr_needs_the_prefix_first(reply, score):
    assert questions.similarity_after_prefix(reply, ["K1", "abcd"]) == pytest.approx(score)


@pytest.mark.parametrize(
    ("reply", "answers", "score"),
    [
        ("Let me see.\nFinal Answer: [b, a, a]", "ab", 1),
        ("Final Answer: [a, x, y]", "ab", 0.4),  # precision 1/3, recall 1/2
        ("Final Answer: []", "", 1),
        ("Final Answer: []", "a", 0),
        ("Final Answer: [a]", "", 0),
        ("[]", "", 0),
        ("Final Answer: a", "a", 0),
        ("Final Answer: [a]\nThat is all.", "a", 0),
    ],
)
def test_graphwalks_reads_the_last_line(reply, answers, score):
    assert questions.final_list_f1(reply, list(answers)) == pytest.approx(score)


@pytest.mark.parametrize(
    ("reply", "score"), [("So: A b c d.", 1), ("a x c d", 0.75), ("b c", 0.5), ("x a b y c d", 0.5), ("x y z v w", 0)]
)
def test_ruler_v2_gives_credit_by_word_error_rate(reply, score):
    assert ruler_v2.mean_match(reply, ["a b c d"]) == score


@pytest.mark.parametrize(
    ("reply", "score"),
    [(r"\boxed{A} or \boxed{\text{B}}", 1), (r"\boxed{A} Answer: B", 0), ("**Answer:** B", 1), ("B", 0), ("", 0)],
)
def test_ruler_v2_reads_the_last_box(reply, score):
    assert ruler_v2.chosen_letter(reply, ["B"]) == score


def test_reasoning_is_not_scored():
    assert without_reasoning("<think>maybe 12</think>\n\n34") == "34"
    assert without_reasoning(" 34") == " 34"


def test_score_has_wilsons_interval_and_depths():
    samples = [Sample(0.1, Outcome(1, 1, 90, ""))] * 8 + [
        Sample(0.1, Outcome(0, 1, 90, "")),
        Sample(0.99, Outcome(0, 1, 190, "")),
    ]
    row = summarize("task", 256, samples)
    assert (row.value, row.samples, row.mean_prompt_tokens) == (80, 10, 100)
    assert row.interval == pytest.approx((49.02, 94.33), abs=0.01)
    assert row.by_depth == [pytest.approx(800 / 9), None, None, None, 0]


def test_perplexity_weighs_tokens_and_has_students_interval():
    assert summarize("", 8, [Sample(None, Outcome(2, 1, 2)), Sample(None, Outcome(3, 3, 4))]).value == pytest.approx(
        math.exp(1.25)
    )
    # Losses of 1 to 6 have a standard error of 0.76376, and Student's quantile for them is 2.5706.
    row = summarize("", 8, [Sample(None, Outcome(7 * loss, 7, 8)) for loss in range(1, 7)])
    assert [math.log(end) for end in row.interval] == pytest.approx([3.5 - 1.9633, 3.5 + 1.9633], abs=0.002)
    assert summarize("", 8, [Sample(None, Outcome(1, 1, 2)), Sample(None, Outcome(9, 1, 2))]).interval[0] == 1
    assert summarize("", 8, [Sample(None, Outcome(0, 0, 8))]).value is None
