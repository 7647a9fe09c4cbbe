"""Four retrieval tasks over symbols. A row is shuffled records of three tokens, and then questions about them.

There is no filler: every record is a plausible answer to some question.
"""

from collections.abc import Callable

import numpy as np

SYMBOLS, GROUPS, VALUES_OF_A_KEY = 128, 4, 8
FIRST_GROUP = SYMBOLS
RECORD, ASK, WALK, STEP, ALL_VALUES, EARLIER, LATER, PADDING = range(SYMBOLS + GROUPS, SYMBOLS + GROUPS + 8)
IGNORED = -100

# [rows, count, tokens] each: the records, the questions, and what must be predicted at each of their tokens.
Problem = tuple[np.ndarray, np.ndarray, np.ndarray]
Task = Callable[[np.random.Generator, int, int], Problem]


def lookup(rng: np.random.Generator, rows: int, count: int) -> Problem:
    """A key is a group and a symbol, and each half alone matches other records too."""
    symbols = _distinct(rng, rows, count // GROUPS).repeat(GROUPS, 1)
    records = _tokens(FIRST_GROUP + np.arange(count) % GROUPS, symbols, rng.integers(SYMBOLS, size=(rows, count)))
    groups, symbols, values = _shuffled(rng, records)[:, : 2 * count // 3].transpose(2, 0, 1)
    return _shuffled(rng, records), _tokens(ASK, groups, symbols), _tokens(IGNORED, IGNORED, values)


def walk(rng: np.random.Generator, rows: int, count: int) -> Problem:
    """The records are the edges of one cycle. The answers are the next two nodes, and the first is not fed back."""
    nodes = _distinct(rng, rows, count)
    paths = _shuffled(rng, _tokens(nodes, np.roll(nodes, -1, 1), np.roll(nodes, -2, 1)))
    starts, first, second = _shuffled(rng, paths)[:, : 2 * count // 3].transpose(2, 0, 1)
    return _tokens(RECORD, paths[..., 0], paths[..., 1]), _tokens(WALK, starts, STEP), _tokens(IGNORED, first, second)


def all_values(rng: np.random.Generator, rows: int, count: int) -> Problem:
    """Each key has several records. The answer is all their values, in ascending order."""
    keys = _distinct(rng, rows, count // VALUES_OF_A_KEY)
    values = _distinct(rng, rows, keys.shape[1] * VALUES_OF_A_KEY)
    ascending = np.sort(values.reshape(rows, -1, VALUES_OF_A_KEY)).transpose(2, 0, 1)
    records = _shuffled(rng, _tokens(RECORD, keys.repeat(VALUES_OF_A_KEY, 1), values))
    return records, _tokens(ALL_VALUES, keys, *ascending[:-1]), _tokens(IGNORED, *ascending)


def order(rng: np.random.Generator, rows: int, count: int) -> Problem:
    """Each key has two records. The answer is the value of the earlier or of the later one."""
    keys, values = _distinct(rng, rows, count // 2), _distinct(rng, rows, count)
    places = np.sort(rng.random((rows, count)).argsort().reshape(rows, -1, 2))
    records = _tokens(RECORD, 0, values)
    np.put_along_axis(records[..., 1], places.reshape(rows, -1), keys.repeat(2, 1), 1)
    later = rng.random(keys.shape) < 0.5
    answers = np.take_along_axis(values, np.where(later, places[..., 1], places[..., 0]), 1)
    return records, _tokens(np.where(later, LATER, EARLIER), keys), _tokens(IGNORED, answers)


TASKS: tuple[Task, ...] = (lookup, walk, all_values, order)


def pose(task: Task, rng: np.random.Generator, rows: int, length: int) -> Problem:
    return task(rng, rows, length // 60 * 12)


def mixture(
    tokenizer: object, rng: np.random.Generator, batch: int, length: int, progress: float, hints: bool = False
) -> dict[str, np.ndarray]:
    """With `hints`, a record's last token is also taught one of the two before it.

    Without them, when a model starts to retrieve is largely luck, which would swamp the comparison.
    """
    ids, targets = np.full((batch, length), PADDING), np.full((batch, length), IGNORED)
    for task, rows in zip(TASKS, np.split(np.arange(batch), len(TASKS)), strict=True):
        records, questions, answers = pose(task, rng, len(rows), length)
        start, end = records[0].size, records[0].size + questions[0].size
        ids[rows, :end] = joined(records, questions)
        targets[rows, start:end] = joined(answers)
        if hints:
            of_group = (records[..., 0] != RECORD) & (rng.random(records.shape[:2]) < 0.5)
            targets[rows, 2:start:3] = np.where(of_group, records[..., 0], records[..., 1])
    return {"input_ids": ids, "labels": np.roll(targets, 1, 1)}


def joined(*parts: np.ndarray) -> np.ndarray:
    return np.concatenate([part.reshape(len(part), -1) for part in parts], 1)


def _distinct(rng: np.random.Generator, rows: int, count: int) -> np.ndarray:
    return rng.random((rows, SYMBOLS)).argsort()[:, :count]


def _shuffled(rng: np.random.Generator, items: np.ndarray) -> np.ndarray:
    return items[np.arange(len(items))[:, None], rng.random(items.shape[:2]).argsort()]


def _tokens(*columns: np.ndarray | int) -> np.ndarray:
    return np.stack(np.broadcast_arrays(*columns), -1)
