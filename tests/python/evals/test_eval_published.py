"""Files in the layouts of the published data sets."""

import json
import re

import pyarrow
import pyarrow.parquet
import pytest

from hysparse import Error, Tokenizer
from hysparse.evals.cases import Settings
from hysparse.evals.journal import Journal
from hysparse.evals.models import Model
from hysparse.evals.run import check_data, run_tasks
from hysparse.options import BUNDLED_MODEL


class Parrot(Model):
    name, identity, raw, tokenizer = "parrot", "parrot", False, Tokenizer(BUNDLED_MODEL)

    def logprobs(self, ids):
        raise NotImplementedError

    def reply(self, question, max_tokens):
        return question.messages[-1]["content"], len(self.encode(question))


def write(path, rows):
    path.parent.mkdir(exist_ok=True)
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    else:
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def evaluate(task, paths, **settings):
    rows = run_tasks([task], Parrot(), Settings(data=paths, **settings), Journal(None), 1, lambda: None)
    return {(row.task, row.length): row for row in rows}


def test_ruler_takes_its_task_from_the_folder(tmp_path):
    row = {"index": 0, "input": "red", "answer_prefix": " green", "outputs": ["green", "blue"], "length": 100}
    needle = row | {"outputs": ["red"], "token_position_answer": 50}
    rows = {"qa_1": row, "vt": row, "niah_single_1": needle}
    found = evaluate("ruler", [write(tmp_path / name / "validation.jsonl", [row]) for name, row in rows.items()])
    scores = {task: row.value for (task, _), row in found.items()}
    assert scores == {"ruler/qa_1": 100, "ruler/vt": 50, "ruler/niah_single_1": 100}
    assert found["ruler/niah_single_1", 4096].by_depth == [None, None, 100, None, None]


def test_ruler_v2_scores_each_task_in_its_own_way(tmp_path):
    text = "Document 1: red\n\nso \\boxed{B}\n\none two three"
    answers = {
        "mv_niah_basic": ["RED", "blue"],
        "mv_niah_medium": ["one two four three"],
        "mk_niah_hard": "B",
        "qa_easy": ["red", "blue"],
        "qa_hard": ["blue", "two"],
    }
    paths = [write(tmp_path / k / "test.jsonl", [{"question": text, "expected_answer": v}]) for k, v in answers.items()]
    found = evaluate("ruler-v2", paths)
    assert [found[f"ruler-v2/{name}", 4096].value for name in answers] == [50, 75, 100, 0, 100]
    with pytest.raises(Error, match="the name of its task"):
        check_data(["ruler-v2"], [paths[0].rename(tmp_path / "mine.jsonl")])


@pytest.mark.parametrize("name", ["2needle_0.parquet", "2needle.jsonl"])
def test_mrcr(tmp_path, name):
    turns = [("user", "a poem"), ("assistant", "abcd"), ("user", "K1abxd")]
    prompt = json.dumps([{"role": role, "content": content} for role, content in turns])
    path = write(
        tmp_path / name, [{"prompt": prompt, "answer": "K1abcd", "random_string_to_prepend": "K1", "n_needles": 2}]
    )
    assert evaluate("mrcr", [path])["mrcr/2-needle", 4096].by_depth == [None, 75, None, None, None]


def test_graphwalks_is_sorted_into_lengths(tmp_path):
    rows = [
        {"prompt": "x" * size + "\nFinal Answer: [a]", "answer_nodes": nodes, "problem_type": "bfs"}
        for size, nodes in [(0, ["a"]), (100, ["a", "b", "c"]), (1, ["b"]), (2, ["a"]), (500, [])]
    ]
    notes = []
    found = evaluate(
        "graphwalks", [write(tmp_path / "g.parquet", rows)], lengths=[64, 256], samples=2, note=notes.append
    )
    assert {key: (row.value, row.samples) for key, row in found.items()} == {
        ("graphwalks/bfs", 64): (50, 2),
        ("graphwalks/bfs", 256): (50, 1),
    }
    assert notes == ["graphwalks: left out 1 of the questions, for having over 256 tokens"]


@pytest.mark.parametrize(
    ("task", "name", "rows", "message"),
    [
        (
            "ruler",
            "a.jsonl",
            [{"input": "", "outputs": ["a"]}, {"input": "", "outputs": "a"}],
            'line 2: needs "outputs"',
        ),
        ("ruler-v2", "qa_easy.jsonl", [{"question": "", "expected_answer": []}], 'line 1: "expected_answer" is empty'),
        ("mrcr", "a.parquet", [{"prompt": "[{"}], 'row 1: "prompt" must be'),
        ("graphwalks", "a.jsonl", [{"answer_nodes": []}], 'line 1: needs "prompt"'),
        ("agentppl", "a.jsonl", [{"text": "a"}], "line 1: agentppl needs"),
    ],
)
def test_a_bad_row_is_named(tmp_path, task, name, rows, message):
    with pytest.raises(Error, match=re.escape(f"{name}, {message}")):
        check_data([task], [write(tmp_path / name, rows)])


def test_a_cut_off_parquet_file_is_named(tmp_path):
    path = write(tmp_path / "a.parquet", [{"prompt": ""}])
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(Error, match=r"a\.parquet is not a whole Parquet file"):
        check_data(["graphwalks"], [path])
