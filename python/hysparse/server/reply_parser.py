"""Splits a reply into reasoning, text and tool calls as it arrives. How it is cut up makes no difference."""

from collections.abc import Callable, Sequence

from hysparse.server.conversation import Tool
from hysparse.server.events import Part, Reasoning, Text
from hysparse.server.syntax.calls import CallSyntax
from hysparse.server.syntax.detection import ReasoningSyntax


def _settled_length(text: str, marker: str) -> int:
    """Leaves out an ending that may yet grow into the marker, and the white space before it."""
    overlap = next((n for n in range(min(len(marker), len(text)), 0, -1) if text.endswith(marker[:n])), 0)
    return len(text[: len(text) - overlap].rstrip())


class ReplyParser:
    """White space beside a marker is dropped. A call comes whole, and one that does not parse stays text."""

    def __init__(
        self,
        reasoning: ReasoningSyntax | None = None,
        calls: CallSyntax | None = None,
        tools: Sequence[Tool] = (),
        in_reasoning: bool = False,
        one_call: bool = False,
    ) -> None:
        self.has_calls = False
        self._one_call = one_call
        self._reasoning = reasoning
        self._calls = calls
        self._tools = {tool.name: tool for tool in tools}
        self._pending = ""
        self._parts: list[Part] = []
        self._ended = False
        self._after_marker = in_reasoning
        self._has_text = False
        self._gap = ""  # the white space before the open call
        self._searched = 0  # how much of the open call has no closer that ends it
        # A state consumes what it can, and returns whether the next state should look at the rest.
        self._state: Callable[[], bool] = self._in_reasoning if in_reasoning else self._at_start

    @property
    def complete(self) -> bool:
        """Whatever follows will be dropped."""
        return self.has_calls and self._one_call

    def feed(self, text: str, last: bool = False) -> list[Part]:
        self._pending += text
        self._ended = last
        while not self.complete and self._state():
            pass
        parts, self._parts = self._parts, []
        return parts

    def _at_start(self) -> bool:
        if self._reasoning:
            opener, text = self._reasoning.opener + self._reasoning.label, self._pending.lstrip()
            if text.startswith(opener):
                return self._enter(self._in_reasoning, text.removeprefix(opener))
            if opener.startswith(text) and not self._ended:
                return False
        self._state = self._in_text
        return True

    def _in_reasoning(self) -> bool:
        assert self._reasoning
        text, closer, rest = self._pending.partition(self._reasoning.closer)
        if closer:
            self._emit(Reasoning, len(text.rstrip()))
            return self._enter(self._in_text, rest)
        self._emit(Reasoning, len(text.rstrip()) if self._ended else _settled_length(text, self._reasoning.closer))
        return False

    def _in_text(self) -> bool:
        calls = self._calls
        if not calls or (calls.leads_reply and self._has_text):
            self._emit(Text, len(self._pending))
            return False
        text, opener, rest = self._pending.partition(calls.opener)
        if not opener:
            self._emit(Text, len(text) if self._ended else _settled_length(text, calls.opener))
            return False
        self._emit(Text, len(text.rstrip()))
        if calls.leads_reply and self._has_text:
            return True
        self._gap, self._pending, self._searched = text[len(text.rstrip()) :], rest, 0
        self._state = self._in_call
        return True

    def _in_call(self) -> bool:
        assert self._calls
        closer = self._calls.closer
        # A closer may stand inside an argument, so each is tried in turn.
        while closer and (end := self._pending.find(closer, self._searched)) >= 0:
            self._searched = end + len(closer)
            if self._take_calls(end, self._searched):
                return True
        if not self._ended:
            return False
        if not self._take_calls(len(self._pending), len(self._pending)):
            opening = self._gap + self._calls.opener
            self._pending = opening + self._pending
            self._emit(Text, len(opening))
            self._state = self._in_text
        return True

    def _take_calls(self, body_end: int, rest_start: int) -> bool:
        assert self._calls
        try:
            calls = self._calls.parse(self._pending[:body_end], self._tools)
        except ValueError:
            return False
        self._parts += calls[:1] if self._one_call else calls
        self.has_calls = True
        return self._enter(self._in_text, self._pending[rest_start:])

    def _enter(self, state: Callable[[], bool], rest: str) -> bool:
        self._state, self._pending, self._after_marker = state, rest, True
        return True

    def _emit(self, kind: type[Text] | type[Reasoning], length: int) -> None:
        text, self._pending = self._pending[:length], self._pending[length:]
        if self._after_marker:
            text = text.lstrip()
        if text:
            self._parts.append(kind(text))
            self._after_marker = False
            self._has_text |= kind is Text
