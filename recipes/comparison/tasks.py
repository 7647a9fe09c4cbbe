"""The first experiment's four retrieval tasks, over shuffled records."""

import numpy as np
from rows import IGNORED, PADDING, RECORD, SYMBOLS, Column, Problem, batch_of, distinct, shuffled, tokens

GROUPS, VALUES_OF_A_KEY = 4, 8
FIRST_GROUP = SYMBOLS
ASK, WALK, STEP, ALL_VALUES, EARLIER, LATER = range(RECORD + 1, PADDING)


def lookup(rng: np.random.Generator, rows: int, count: int) -> Problem:
    """A key is a group and a symbol, and each half alone matches other records too."""
    symbols = distinct(rng, rows, count // GROUPS).repeat(GROUPS, 1)
    records = tokens(FIRST_GROUP + np.arange(count) % GROUPS, symbols, rng.integers(SYMBOLS, size=(rows, count)))
    groups, symbols, values = shuffled(rng, records)[:, : 2 * count // 3].transpose(2, 0, 1)
    return shuffled(rng, records), tokens(ASK, groups, symbols), tokens(IGNORED, IGNORED, values)


def walk(rng: np.random.Generator, rows: int, count: int) -> Problem:
    """The records are the edges of one cycle. The answers are the next two nodes, and the first is not fed back."""
    nodes = distinct(rng, rows, count)
    paths = shuffled(rng, tokens(nodes, np.roll(nodes, -1, 1), np.roll(nodes, -2, 1)))
    starts, first, second = shuffled(rng, paths)[:, : 2 * count // 3].transpose(2, 0, 1)
    return tokens(RECORD, paths[..., 0], paths[..., 1]), tokens(WALK, starts, STEP), tokens(IGNORED, first, second)


def all_values(rng: np.random.Generator, rows: int, count: int) -> Problem:
    """Each key has several records. The answer is all their values, in ascending order."""
    keys = distinct(rng, rows, count // VALUES_OF_A_KEY)
    values = distinct(rng, rows, keys.shape[1] * VALUES_OF_A_KEY)
    ascending = np.sort(values.reshape(rows, -1, VALUES_OF_A_KEY)).transpose(2, 0, 1)
    records = shuffled(rng, tokens(RECORD, keys.repeat(VALUES_OF_A_KEY, 1), values))
    return records, tokens(ALL_VALUES, keys, *ascending[:-1]), tokens(IGNORED, *ascending)


def order(rng: np.random.Generator, rows: int, count: int) -> Problem:
    """Each key has two records. The answer is the value of the earlier or of the later one."""
    keys, values = distinct(rng, rows, count // 2), distinct(rng, rows, count)
    places = np.sort(rng.random((rows, count)).argsort().reshape(rows, -1, 2))
    records = tokens(RECORD, 0, values)
    np.put_along_axis(records[..., 1], places.reshape(rows, -1), keys.repeat(2, 1), 1)
    later = rng.random(keys.shape) < 0.5
    answers = np.take_along_axis(values, np.where(later, places[..., 1], places[..., 0]), 1)
    return records, tokens(np.where(later, LATER, EARLIER), keys), tokens(IGNORED, answers)


TASKS = (lookup, walk, all_values, order)
COLUMNS = {
    "Look-up": Column(lookup, slice(2, 3)),
    "Look-up, 4× as long": Column(lookup, slice(2, 3), 4),
    "Eight values": Column(all_values, slice(1, None)),
    "Order": Column(order, slice(1, 2)),
    "Two hops": Column(walk, slice(2, 3)),
}


def records_in(length: int) -> int:
    return length // 60 * 12


def mixture(
    tokenizer: object, rng: np.random.Generator, batch: int, length: int, progress: float, hints: bool = False
) -> dict[str, np.ndarray]:
    return batch_of(TASKS, rng, batch, length, records_in(length), hints)
