"""Tokenising plain text of any length in bounded memory, remembering recent results."""

import secrets
import threading
from array import array
from collections import OrderedDict
from dataclasses import dataclass

import tokenizers

WINDOW = 1 << 15  # characters tokenised at once: the library needs hundreds of bytes for each
OVERLAP = 1 << 10
AGREEMENT = 4  # tokens on each side of a seam that two windows must share
CACHE_CHARACTERS = 1 << 24
_ENTRY_OVERHEAD = 448  # bytes of Python objects around an entry, counted as characters


@dataclass
class _Window:
    start: int
    end: int
    origin: int  # where the encoding's offsets count from
    encoding: tokenizers.Encoding
    ids: list[int]
    first: int  # the first token that belongs in the result

    def token_at(self, position: int) -> tuple[int, int] | None:
        """The index and start of the token that holds a character, unless normalising dropped it."""
        index = self.encoding.char_to_token(position - self.origin)
        span = None if index is None else self.encoding.token_to_chars(index)
        return None if index is None or span is None else (index, self.origin + span[0])


class Encoder:
    """Takes over a tokenizer. Never gives a special token."""

    def __init__(self, tokenizer: tokenizers.Tokenizer) -> None:
        # SentencePiece puts a space before a text's first segment only. Later ones follow this token, as they would
        # follow a special one.
        self._anchor = f"\uffff{secrets.token_hex(16)}"
        tokenizer.add_tokens([tokenizers.AddedToken(self._anchor, normalized=False)])
        tokenizer.encode_special_tokens = True
        tokenizer.post_processor = tokenizers.processors.Sequence([])  # some trim the offsets
        self._tokenizer = tokenizer
        self._cache: OrderedDict[tuple[str, bool], array[int]] = OrderedDict()
        self._cached_characters = 0
        self._lock = threading.Lock()

    def encode(self, text: str, at_start: bool) -> "array[int]":
        """The result is shared: do not change it."""
        key = (text, at_start)
        with self._lock:
            if key in self._cache:
                self._cache.move_to_end(key)
                return self._cache[key]
        ids = self._encode_in_windows(text, at_start)
        with self._lock:
            if key not in self._cache:
                self._cache[key] = ids
                self._cached_characters += len(text) + _ENTRY_OVERHEAD
            while self._cached_characters > CACHE_CHARACTERS:
                (evicted, _), _ = self._cache.popitem(last=False)
                self._cached_characters -= len(evicted) + _ENTRY_OVERHEAD
        return ids

    def _encode_in_windows(self, text: str, at_start: bool) -> "array[int]":
        # Tokens depend on their neighbourhood only, so windows are joined where they overlap and agree.
        ids = array("i")
        window = self._window(text, 0, WINDOW, at_start)
        while window.end < len(text):
            if seam := self._next_window(text, window):
                last, following = seam
                ids.fromlist(window.ids[window.first : last])
                window = following
            else:
                first = window.first
                window = self._window(text, window.start, 2 * (window.end - window.start), at_start)
                window.first = first
        ids.fromlist(window.ids[window.first :])
        return ids

    def _next_window(self, text: str, window: _Window) -> tuple[int, _Window] | None:
        restart = window.token_at(window.end - OVERLAP)
        ours = window.token_at(window.end - OVERLAP // 2)
        if restart is None or ours is None:
            return None
        following = self._window(text, restart[1], WINDOW, False)
        theirs = following.token_at(window.end - OVERLAP // 2)
        if theirs is None or theirs[1] != ours[1] or min(ours[0] - window.first, theirs[0]) <= AGREEMENT:
            return None
        last, following.first = ours[0], theirs[0]
        around = following.ids[following.first - AGREEMENT : following.first + AGREEMENT]
        return (last, following) if window.ids[last - AGREEMENT : last + AGREEMENT] == around else None

    def _window(self, text: str, start: int, length: int, at_start: bool) -> _Window:
        anchor = "" if at_start and start == 0 else self._anchor
        # Only the batch call releases the GIL.
        (encoding,) = self._tokenizer.encode_batch([anchor + text[start : start + length]], add_special_tokens=False)
        return _Window(start, start + length, start - len(anchor), encoding, encoding.ids, 1 if anchor else 0)
