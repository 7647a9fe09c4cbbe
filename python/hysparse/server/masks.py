"""Which tokens may come next."""

from collections.abc import Iterable, Sequence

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

    def next(self, guesses: Sequence[int] = ()) -> list[bytes]:
        """For the next token, and after each of the guesses while they are allowed. Empty if the reply is complete."""
        masks: list[bytes] = []
        taken = 0
        while not (self._constraint and self._constraint.complete):
            bits = self._allowed
            if self._constraint:
                bits &= int.from_bytes(self._constraint.mask(), "little")
            if self._missing > taken:
                bits = bits & ~self._ends or bits
            if taken and not bits:
                break
            masks.append(bits.to_bytes(self._size, "little"))
            if taken == len(guesses) or not bits >> guesses[taken] & 1:
                break
            if self._constraint:
                self._constraint.advance([guesses[taken]])
            taken += 1
        if self._constraint and taken:
            self._constraint.take_back(taken)
        return masks

    def _bits(self, tokens: Iterable[int]) -> int:
        mask = bytearray(self._size)
        for token in tokens:
            mask[token // 8] |= 1 << token % 8
        return int.from_bytes(mask, "little")
