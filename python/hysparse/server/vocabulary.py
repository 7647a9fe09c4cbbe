"""The tokens as bytes, which grammars and log-probabilities need."""

from collections.abc import Iterable
from functools import cached_property

from llguidance import LLTokenizer

from hysparse import Engine, ScoredToken
from hysparse.server.events import Logprob


class Vocabulary:
    def __init__(self, engine: Engine) -> None:
        self.tokenizer = engine.tokenizer
        self.eos_tokens = engine.eos_tokens
        self._size = max(engine.info.vocab_size, self.tokenizer.size)

    @cached_property
    def guidance(self) -> LLTokenizer:
        """Built on first use: it takes time and memory that plain requests never need."""
        return LLTokenizer(self.tokenizer.source(), n_vocab=self._size, eos_token=sorted(self.eos_tokens) or None)

    def single_tokens(self, markers: Iterable[str]) -> dict[str, int]:
        """The markers that the model writes as one token."""
        encoded = {marker: self.tokenizer.encode(marker, parse_special=True, bos=False) for marker in markers}
        return {marker: ids[0] for marker, ids in encoded.items() if len(ids) == 1}

    def bytes_of(self, token: int) -> bytes:
        return self.guidance.decode_bytes([token])

    def scored(self, token: ScoredToken) -> Logprob:
        top = tuple(Logprob(self.bytes_of(other.id), other.logprob) for other in token.top)
        return Logprob(self.bytes_of(token.id), token.logprob, top)
