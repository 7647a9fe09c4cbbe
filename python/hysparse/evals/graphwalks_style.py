"""Walks like those of OpenAI's GraphWalks, on a random directed graph that is given as a list of edges."""

from collections.abc import Collection

from hysparse.evals.filler import Draft, distinct
from hysparse.evals.questions import Question, asked, final_list_f1

Edges = list[tuple[str, str]]
_EDGE_SIZE = len("0123456789 -> 0123456789\n")
_EDGES_PER_NODE = 2


def parents(draft: Draft) -> Question:
    edges = _graph(draft)
    _, node = draft.rng.choice(edges)
    answer = {source for source, target in edges if target == node}
    return _question(edges, f"Find every node that has an edge to {node}.", answer)


def breadth_first(draft: Draft) -> Question:
    edges = _graph(draft)
    start, _ = draft.rng.choice(edges)
    steps = draft.rng.randint(1, 3)
    seen, frontier = {start}, {start}
    for _ in range(steps):
        frontier = {target for source, target in edges if source in frontier} - seen
        seen |= frontier
    return _question(edges, f"Find every node whose shortest path from {start} has length {steps}.", frontier)


def _graph(draft: Draft) -> Edges:
    new_node = distinct(lambda: f"{draft.rng.getrandbits(40):010x}")
    nodes = [new_node() for _ in range(4 + draft.size // (_EDGE_SIZE * _EDGES_PER_NODE))]
    pairs = (draft.rng.sample(nodes, 2) for _ in range(_EDGES_PER_NODE * len(nodes)))
    return list(dict.fromkeys((source, target) for source, target in pairs))


def _question(edges: Edges, operation: str, answer: Collection[str]) -> Question:
    listed = "\n".join(f"{source} -> {target}" for source, target in edges)
    form = "End with a line of the form Final Answer: [node, node], with empty brackets if there is none."
    text = f"These are the edges of a directed graph.\n{listed}\n{operation} {form}"
    return Question(asked(text), sorted(answer), final_list_f1, 512)


GENERATORS = {"bfs": breadth_first, "parents": parents}
