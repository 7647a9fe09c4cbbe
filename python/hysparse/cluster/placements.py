"""Which replica holds which context, as far as the router's own choices tell, and which should get the next."""

import hashlib
import itertools
import re
from array import array
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

Replica = TypeVar("Replica", bound=Hashable)

# A cut falls wherever six tokens in a row toss this pattern, so an edit moves only the cuts beside it.
_COIN = bytes(hashlib.sha256(bytes([value])).digest()[0] & 1 for value in range(256))
_CUT = re.compile(bytes([1, 1, 0, 1, 0, 0]))
_LONGEST_BLOCK = 256
_SPARE_REQUESTS = 8
_NEGLIGIBLE = 1 / 32  # of a prompt


def blocks_of(prompt: "array[int]", salt: str, reuse: str) -> dict[int, int]:
    """The hash and length of each block. Under prefix reuse, a hash covers all earlier tokens too."""
    data, size = prompt.tobytes(), prompt.itemsize
    blocks, earlier = {}, 0
    for first, end in itertools.pairwise(_cuts(data[::size]) if reuse != "off" else ()):
        key = hash((salt, earlier, data[first * size : end * size]))
        blocks[key] = end - first
        earlier = key if reuse == "prefix" else 0
    return blocks


def _cuts(low_bytes: bytes) -> Iterator[int]:
    last = 0
    for cut in (*(match.end() for match in _CUT.finditer(low_bytes.translate(_COIN))), len(low_bytes)):
        yield from range(last, cut, _LONGEST_BLOCK)
        last = cut
    yield last


@dataclass(frozen=True)
class Route:
    """A request as the router sees it, and what a replica has room for."""

    blocks: dict[int, int]
    cache_capacity: int
    max_batch: int
    max_queue: int


@dataclass
class _Memory:
    blocks: OrderedDict[int, int] = field(default_factory=OrderedDict)  # least recently used first
    tokens: int = 0
    requests: set[str] = field(default_factory=set)

    def held(self, route: Route) -> int:
        return sum(length for key, length in route.blocks.items() if key in self.blocks)

    def add(self, route: Route) -> None:
        for key, length in route.blocks.items():
            self.tokens += length - self.blocks.pop(key, 0)
            self.blocks[key] = length
        while self.tokens > route.cache_capacity:
            self.tokens -= self.blocks.popitem(last=False)[1]


class Placements(Generic[Replica]):
    def __init__(self) -> None:
        self._memories: dict[Replica, _Memory] = {}

    def place(self, request: str, route: Route, replicas: Sequence[Replica]) -> Replica:
        """Chooses one, which counts as busy with the request until `release`. Replicas not listed are forgotten."""
        self._memories = memories = {each: self._memories.get(each) or _Memory() for each in replicas}
        for memory in memories.values():
            memory.requests.discard(request)
        least = min(len(memory.requests) for memory in memories.values())
        held = {each: memory.held(route) for each, memory in memories.items() if not _overloaded(memory, least, route)}
        roomy = {
            each: held[each] for each in held if not _crowded(memories[each], held[each], memories.values(), route)
        }
        held = roomy or held
        enough = max(held.values()) - _NEGLIGIBLE * sum(route.blocks.values())
        chosen = min(
            (each for each in held if held[each] >= enough),
            key=lambda each: (len(memories[each].requests), -held[each], memories[each].tokens),
        )
        memories[chosen].add(route)
        memories[chosen].requests.add(request)
        return chosen

    def release(self, request: str, replica: Replica) -> None:
        if replica in self._memories:
            self._memories[replica].requests.discard(request)


def _overloaded(memory: _Memory, least: int, route: Route) -> bool:
    """Far busier than the least busy replica, or about to queue or refuse what that one would not."""
    limits = (2 * least + _SPARE_REQUESTS, route.max_batch, route.max_batch + route.max_queue)
    return any(least < limit <= len(memory.requests) for limit in limits)


def _crowded(memory: _Memory, held: int, everyone: Iterable[_Memory], route: Route) -> bool:
    """Otherwise a common system prompt would draw all contexts into one cache, while the others stay empty."""
    capacity = route.cache_capacity
    evicts = memory.tokens + sum(route.blocks.values()) - held > capacity
    return evicts and held < capacity / 8 and any(other.tokens < capacity / 2 for other in everyone)
