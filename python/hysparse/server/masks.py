"""Which tokens may come next."""

from collections.abc import Iterable

from hysparse.server.conversation import Settings
from hysparse.server.errors import ApiError
from hysparse.server.grammar import Constraint


class Masks:
    """Of a grammar, `allowed_token_ids` and `min_tokens` together."""

    def __init__(self, constraint: Constraint | None, settings: Settings, ends: Iterable[int], size: int) -> None:
        if any(token >= size for token in settings.allowed_tokens):
            raise ApiError(f"allowed_token_ids has an id outside the vocabulary of {size}")
        self.needed = bool(constraint or settings.allowed_tokens or settings.min_tokens)
        self._constraint = constraint
        self._size = (size + 7) // 8
        self._allowed = self._bits(settings.allowed_tokens) or (1 << size) - 1
        self._ends = self._bits(token for token in (*ends, *settings.stop_tokens) if token < size)
        self._missing = settings.min_tokens

    def advance(self, tokens: list[int]) -> None:
        self._missing -= len(tokens)
        if self._constraint:
            self._constraint.advance(tokens)

    def next(self) -> bytes | None:
        """None if the reply is complete."""
        bits = self._allowed
        if self._constraint:
            if self._constraint.complete:
                return None
            bits &= int.from_bytes(self._constraint.mask(), "little")
        if self._missing > 0:
            bits = bits & ~self._ends or bits
        return bits.to_bytes(self._size, "little")

    def _bits(self, tokens: Iterable[int]) -> int:
        mask = bytearray(self._size)
        for token in tokens:
            mask[token // 8] |= 1 << token % 8
        return int.from_bytes(mask, "little")
