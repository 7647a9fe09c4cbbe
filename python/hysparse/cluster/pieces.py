"""Which of a prompt's missing entries are worth prefilling elsewhere, and in which pieces."""

import itertools
import math
from collections.abc import Sequence

SHORTEST_PIECE = 1024  # less is computed sooner than it is sent for
LONGEST_PIECE = 128 * 1024  # so that other prompts get a turn


def pieces_of(gaps: Sequence[range], overlap: int | None, workers: int) -> list[range]:
    """`overlap` is the number of tokens that a worker must run before a piece; None for all."""
    if overlap is None:
        return [gap for gap in gaps if len(gap) >= max(SHORTEST_PIECE, gap.start)]
    shortest = max(SHORTEST_PIECE, 2 * overlap)
    gaps = [gap for gap in gaps if len(gap) >= shortest]
    total = sum(map(len, gaps))
    shares = workers * math.ceil(total / workers / max(LONGEST_PIECE, shortest))
    pieces = []
    for gap in gaps:
        count = min(max(1, round(shares * len(gap) / total)), len(gap) // shortest)
        cuts = (gap.start + len(gap) * index // count for index in range(count + 1))
        pieces += [range(first, end) for first, end in itertools.pairwise(cuts)]
    return pieces
