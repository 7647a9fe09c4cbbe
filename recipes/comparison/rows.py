"""What the experiments share. A row is records of three tokens, and then questions about them.

There is no filler: every record is a plausible answer to some question.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

SYMBOLS = 128
RECORD, PADDING = 132, 139
IGNORED = -100

# [rows, count, tokens] each: the records, the questions, and what must be predicted at each of their tokens.
Problem = tuple[np.ndarray, np.ndarray, np.ndarray]
Task = Callable[[np.random.Generator, int, int], Problem]  # of a number of rows, and of records in each


class Column(NamedTuple):
    task: Task
    places: slice  # the tokens of a question at which every prediction must be right
    stretch: int = 1  # its multiple of the last stage's length


def batch_of(
    tasks: Sequence[Task], rng: np.random.Generator, batch: int, length: int, count: int, hints: bool
) -> dict[str, np.ndarray]:
    """With `hints`, a record's last token is also taught one of the two before it.

    Without them, when a model starts to retrieve is largely luck, which would swamp the comparison.
    """
    ids, targets = np.full((batch, length), PADDING), np.full((batch, length), IGNORED)
    for task, rows in zip(tasks, np.split(np.arange(batch), len(tasks)), strict=True):
        records, questions, answers = task(rng, len(rows), count)
        start, end = records[0].size, records[0].size + questions[0].size
        ids[rows, :end] = joined(records, questions)
        targets[rows, start:end] = joined(answers)
        if hints:
            of_group = (records[..., 0] != RECORD) & (rng.random(records.shape[:2]) < 0.5)
            targets[rows, 2:start:3] = np.where(of_group, records[..., 0], records[..., 1])
    return {"input_ids": ids, "labels": np.roll(targets, 1, 1)}


def joined(*parts: np.ndarray) -> np.ndarray:
    return np.concatenate([part.reshape(len(part), -1) for part in parts], 1)


def distinct(rng: np.random.Generator, rows: int, count: int, among: int = SYMBOLS) -> np.ndarray:
    return rng.random((rows, among)).argsort()[:, :count]


def shuffled(rng: np.random.Generator, items: np.ndarray) -> np.ndarray:
    return items[np.arange(len(items))[:, None], rng.random(items.shape[:2]).argsort()]


def tokens(*columns: np.ndarray | int) -> np.ndarray:
    return np.stack(np.broadcast_arrays(*columns), -1)
