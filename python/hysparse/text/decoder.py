"""Turning tokens into text as they arrive."""

from collections.abc import Collection, Sequence

from hysparse.text.tokenizer import Tokenizer


class Decoder:
    """Gives whole characters only. `context` is the tokens just before, which decide on a leading space."""

    def __init__(self, tokenizer: Tokenizer, context: Sequence[int] = (), keep_special: Collection[int] = ()) -> None:
        self._tokenizer = tokenizer
        self._hidden = tokenizer.special_ids.difference(keep_special)
        self._context = list(context)
        self._pending: list[int] = []

    def add(self, token: int) -> str:
        if token in self._hidden:
            return ""
        self._pending.append(token)
        text = self.rest()
        if text.endswith("\ufffd"):
            return ""
        self._context, self._pending = self._pending, []
        return text

    def rest(self) -> str:
        """What is held back, with U+FFFD for an unfinished character."""
        before = self._tokenizer.decode(self._context, keep_special=True)
        return self._tokenizer.decode(self._context + self._pending, keep_special=True)[len(before) :]


class StopStrings:
    """Passes text on up to the first stop string, holding back what could be the beginning of one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = [stop for stop in stops if stop]
        self.held = ""
        self.found: str | None = None

    def add(self, text: str) -> str:
        text = self.held + text
        if matches := [(text.find(stop) + len(stop), -len(stop), stop) for stop in self._stops if stop in text]:
            end, _, self.found = min(matches)  # the first to be complete, however the text was split
            self.held = ""
            return text[: end - len(self.found)]
        starts = range(max(len(text) - max(map(len, self._stops), default=0), 0), len(text))
        safe = next((i for i in starts if any(stop.startswith(text[i:]) for stop in self._stops)), len(text))
        self.held = text[safe:]
        return text[:safe]
