"""The recipes' data against plain solvers, and their commands at a tiny size."""

import importlib
import json
import re

import numpy as np
import pytest

from hysparse.options import BUNDLED_MODEL
from hysparse.training.recipe import read_recipe
from hysparse.training.trainer import Trainer


@pytest.fixture
def load(checkout, monkeypatch):
    def load(folder, module):
        monkeypatch.syspath_prepend(checkout / "recipes" / folder)
        return importlib.import_module(module)

    return load


def test_the_default_recipe_trains_the_shipped_shape(checkout):
    small = ["device=cpu", "workers=0", "stages.0.batch=1"]
    trainer = Trainer(read_recipe(checkout / "recipes/default-model/recipe.yaml", small))
    shipped = json.loads((BUNDLED_MODEL / "config.json").read_bytes())
    assert {key: getattr(trainer.model.config, key) for key in shipped} == shipped
    assert 4 < trainer.step()[0] < 7


@pytest.mark.parametrize("seed", range(4))
def test_taught_answers_are_those_of_the_text(load, seed):
    generate = load("default-model", "conversations").conversations
    batch = generate(None, np.random.default_rng(seed), 8, 768, 1, filler_bias=9, ramp=1, near_misses=0.5, document=512)
    answers = []
    for ids, labels in zip(batch["input_ids"], batch["labels"], strict=True):
        row, read = "".join(map(chr, ids)), ""
        for turn in re.finditer("\u0100(.*?)\u0102\u0101(.*?)\u0102", row, re.DOTALL):
            read += turn[1]
            answers.append(turn[2])
            assert labels[turn.end() - 2] == ids[turn.end() - 2]
            assert (labels[turn.start() : turn.end(1)] == -100).all()
            if turn[2].endswith(" is not found."):
                assert turn[2].removesuffix("not found.").lower() not in read.lower()
            elif turn[2] != "not found":
                subject, value = turn[2][:-1].rsplit(" is ", 1)
                assert re.search(f"(?i:{re.escape(subject)}) is {re.escape(value)}[.\n]", read) or "Ã" in subject
    assert 0.1 < answers.count("not found") / len(answers) < 0.5


@pytest.mark.parametrize("length", [64, 512])
def test_the_comparisons_answers_follow_from_the_records(load, length):
    tasks = load("comparison", "tasks")
    for task in tasks.TASKS:
        problem = task(np.random.default_rng(length), 3, tasks.records_in(length))
        for records, questions, answers in zip(*(part.tolist() for part in problem), strict=True):
            values = {}
            for group, key, value in records:
                values.setdefault((group, key) if task is tasks.lookup else key, []).append(value)
            for (kind, key, *rest), answer in zip(questions, answers, strict=True):
                if kind == tasks.ASK:
                    expected = values[key, rest[0]]
                elif kind == tasks.WALK:
                    expected = values[key] + values[values[key][0]]
                elif kind == tasks.ALL_VALUES:
                    expected = sorted(values[key])
                else:
                    expected = [values[key][kind == tasks.LATER]]
                assert [token for token in answer if token != tasks.IGNORED] == expected


def test_the_cycles_answers_follow_from_the_edges(load):
    cycles = load("comparison", "cycles")
    for name, (task, places, _) in cycles.COLUMNS.items():
        problem = task(np.random.default_rng(0), 3, cycles.records_in(480))
        assert (problem[2][..., places] != cycles.IGNORED).all()
        for records, questions, answers in zip(*(part.tolist() for part in problem), strict=True):
            after = {(group, node): following for group, node, following in records}
            assert (len({group for group, _, _ in records[:8]}) == 1) == name.endswith("together")
            for (*own, kind, group, node), answer in zip(questions, answers, strict=True):
                node = after[group, node]
                if kind == cycles.TWO_HOPS:
                    node = after[group, node]
                elif kind == cycles.LOCAL_HOP:
                    (node,) = (end for start, end in zip(own[1::3], own[2::3], strict=True) if start == node)
                assert answer == [cycles.IGNORED] * (len(own) + 2) + [node]


@pytest.mark.parametrize(("experiment", "variants"), [("records", 8), ("cycles", 6)])
def test_the_comparison_prints_a_row_for_each_variant(load, capsys, experiment, variants):
    tiny = ["device=cpu", "stages=[{steps: 1, length: 64, batch: 4}]", "model.hidden_size=16", "model.head_dim=16"]
    load("comparison", "compare").compare(tiny, "0", rows=1, only=experiment)
    record, _, _, *rows = capsys.readouterr().out.splitlines()
    assert [row.split(" | ")[0][2:] for row in rows] == list(json.loads(record)["scores"])
    assert len(rows) == variants
