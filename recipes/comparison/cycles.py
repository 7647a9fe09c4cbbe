"""The second experiment's tasks, in which a second look-up depends on the result of the first.

Each group joins the same eight nodes in a cycle of its own. A record is one edge: a group, a node and the next node.
"""

from functools import partial

import numpy as np
from rows import IGNORED, Column, Problem, batch_of, distinct, joined, shuffled, tokens

NODES, GROUPS, OWN_EDGES = 8, 16, 4
FIRST_GROUP = NODES
OWN_GROUP, ONE_HOP, TWO_HOPS, LOCAL_HOP = range(NODES + GROUPS, NODES + GROUPS + 4)


def walk(rng: np.random.Generator, rows: int, count: int, kind: int, scattered: bool = True) -> Problem:
    """The answer is the node one or two edges on. The node between is not written."""
    paths = _paths(rng, rows, count).reshape(rows, count, -1)
    groups, starts, *ends = shuffled(rng, paths)[:, : 2 * count // 3].transpose(2, 0, 1)
    records = shuffled(rng, paths) if scattered else paths
    return records[..., :3], tokens(kind, groups, starts), tokens(IGNORED, IGNORED, ends[kind - ONE_HOP])


def local_hop(rng: np.random.Generator, rows: int, count: int) -> Problem:
    """A question brings four edges of its own, and the second hop is along one of them.

    Other questions' edges look the same, so only the nearest will do.
    """
    edges = _paths(rng, rows, count)[..., :3].reshape(rows, count, 3)
    asked = shuffled(rng, edges)[:, : count // NODES].reshape(-1, 3)
    starts = (asked[:, 2:] + np.pad(1 + distinct(rng, len(asked), OWN_EDGES - 1, NODES - 1), [(0, 0), (1, 0)])) % NODES
    ends = distinct(rng, len(asked), OWN_EDGES, NODES)
    own = joined(shuffled(rng, tokens(OWN_GROUP, starts, ends)))
    questions = joined(own, tokens(LOCAL_HOP, asked[:, 0], asked[:, 1]))
    answers = joined(np.full_like(questions[:, 1:], IGNORED), ends[:, 0])
    shape = rows, count // NODES, -1
    return shuffled(rng, edges), questions.reshape(shape), answers.reshape(shape)


def _paths(rng: np.random.Generator, rows: int, count: int) -> np.ndarray:
    """[rows, groups, edges, tokens]: a group, a node and the two after it."""
    groups = FIRST_GROUP + distinct(rng, rows, count // NODES, GROUPS).reshape(-1, 1)
    nodes = distinct(rng, len(groups), NODES, NODES)
    paths = tokens(groups, nodes, np.roll(nodes, -1, 1), np.roll(nodes, -2, 1))
    return shuffled(rng, paths).reshape(rows, count // NODES, NODES, -1)


COLUMNS = {
    "One hop": Column(partial(walk, kind=ONE_HOP), slice(2, 3)),
    "Two hops, scattered": Column(partial(walk, kind=TWO_HOPS), slice(2, 3)),
    "Two hops, together": Column(partial(walk, kind=TWO_HOPS, scattered=False), slice(2, 3)),
    "Second hop in the question": Column(local_hop, slice(-1, None)),
}
TASKS = [column.task for column in COLUMNS.values()]


def records_in(length: int) -> int:
    return length // 40 * NODES


def mixture(
    tokenizer: object, rng: np.random.Generator, batch: int, length: int, progress: float, basics: bool = False
) -> dict[str, np.ndarray]:
    """The `basics` are single hops, with hints."""
    return batch_of(TASKS[:1] if basics else TASKS, rng, batch, length, records_in(length), basics)
