"""Each generated question is solved again from its text alone, and must then get full marks."""

import collections
import re

import pytest

from hysparse import Error, Tokenizer
from hysparse.evals import generated
from hysparse.evals.cases import Settings
from hysparse.evals.models import Model
from hysparse.options import BUNDLED_MODEL


def look_up(text, request):
    names = re.search(r"for (.*)\?", request)[1].split(", ")
    return [code for name, code in re.findall(r"The code for (\S+) is (\S+)\.", text) if name in names]


def track(text, request):
    values = {}
    for name, source in re.findall(r"(\w+) = (\w+)", text):
        values[name] = values.get(source, source)
    return [name for name, value in values.items() if value in request]


def count_words(text, request):
    count = 3 if "three" in request else 10
    ranked = collections.Counter(re.findall("[a-z]+", text)).most_common()
    assert ranked[count - 1][1] > ranked[count][1]
    return [word for word, _ in ranked[:count]]


def walk(text, request):
    edges = re.findall(r"(\w+) -> (\w+)", text)
    node = re.search("[0-9a-f]{10}", request)[0]
    if "edge to" in request:
        return [source for source, target in edges if target == node]
    distances = collections.defaultdict(lambda: 99, {node: 0})
    for source, target in edges * 4:
        distances[target] = min(distances[target], distances[source] + 1)
    return [each for each, distance in distances.items() if f"length {distance}." in request]


SOLVERS = {"the code": look_up, "variable": track, "most often": count_words, "Final Answer": walk}


class Solver(Model):
    name, identity, raw, tokenizer = "solver", "solver", False, Tokenizer(BUNDLED_MODEL)

    def __init__(self):
        self.questions = []

    def logprobs(self, ids):
        raise NotImplementedError

    def reply(self, question, max_tokens):
        self.questions.append(question)
        *turns, last = (message["content"] for message in question.messages)
        if turns:
            prefix, number, subject = re.match(r"Write (\w+) .* your (\d)\w\w (.*) exactly", last).groups()
            passages = [turns[i + 1] for i, turn in enumerate(turns) if turn == f"Write a {subject}."]
            reply = prefix + passages[int(number) - 1]
        else:
            text, _, request = last.rpartition("\n")
            found = next(solve for cue, solve in SOLVERS.items() if cue in request)(text, request)
            assert sorted(found) == sorted(question.answers)
            reply = f"Final Answer: [{', '.join(found)}]"
        return reply, len(self.encode(question))


@pytest.mark.parametrize("task", generated.GENERATORS)
def test_questions_can_be_solved_and_fill_the_length(task):
    solver = Solver()
    for case in generated.cases(task, solver, Settings(lengths=[2500, 16384], samples=5)):
        outcome = case.run()
        assert outcome.total == 1
        assert 0.88 * case.length <= outcome.prompt_tokens + solver.questions[-1].max_tokens <= case.length


@pytest.mark.parametrize("task", ["ruler-style/single-2", "ruler-style/multikey-3", "mrcr-style/4-needle"])
def test_answers_lie_at_their_depth_in_every_band(task):
    solver = Solver()
    for band, case in enumerate(generated.cases(task, solver, Settings(lengths=[16384], samples=5))):
        case.run()
        question = solver.questions[-1]
        text = "".join(message["content"] for message in question.messages)
        assert text.index(question.answers[-1]) / len(text) == pytest.approx(case.depth, abs=0.04)
        assert int(case.depth * 5) == band


def test_the_seed_decides_the_questions():
    def keys(**settings):
        return [case.key for case in generated.cases("graphwalks-style/bfs", Solver(), Settings(**settings))]

    assert keys(samples=2) == keys(samples=4)[:2]
    assert len({*keys(samples=4), *keys(samples=4, seed=1)}) == 8


def test_filler_may_be_the_users_own(tmp_path):
    (tmp_path / "essay.txt").write_text("Quite a short essay. ")
    solver = Solver()
    (case,) = generated.cases("ruler-style/single-2", solver, Settings(samples=1, data=[tmp_path / "essay.txt"]))
    assert case.run().total == 1
    assert solver.questions[0].messages[0]["content"].count("short essay") > 150


@pytest.mark.parametrize("length", [1, 600])
def test_too_short_a_length_is_refused(length):
    with pytest.raises(Error, match=f"{length} tokens are too few for mrcr-style/8-needle"):
        next(generated.cases("mrcr-style/8-needle", Solver(), Settings(lengths=[length])))
