"""Splits a reply into reasoning, text and tool calls as it arrives. How it is cut up makes no difference."""

import re
from collections.abc import Callable, Sequence

from hysparse.server.conversation import Tool, ToolCall
from hysparse.server.events import CallDraft, Part, Reasoning, Text
from hysparse.server.syntax.calls import CallSyntax, Drafter
from hysparse.server.syntax.detection import ReasoningSyntax
from hysparse.server.syntax.json_calls import bare_calls
from hysparse.text.decoder import StopStrings

# How a reply begins, without its white space, if it is a call in JSON that lacks the model's markers.
_BARE_OPENINGS = tuple(f'{fence}{bracket}{{"name"' for fence in ("", "```", "```json") for bracket in ("", "["))
_MOST_DRAFTS = 8  # openers in unclosed reasoning that are tried


def _settled_length(text: str, *markers: str) -> int:
    """Leaves out an ending that may yet grow into a marker, and the white space before it."""
    overlaps = (n for marker in markers for n in range(1, len(marker)) if text.endswith(marker[:n]))
    return len(text[: len(text) - max(overlaps, default=0)].rstrip())


def _first_of(text: str, markers: Sequence[str], start: int = 0) -> tuple[int, str] | None:
    return min(((at, marker) for marker in markers if (at := text.find(marker, start)) >= 0), default=None)


class ReplyParser:
    """White space beside a marker is dropped. A call that does not parse stays text.

    Stop strings apply to the text alone. Unless a grammar holds the calls, common slips in them are forgiven.
    """

    def __init__(
        self,
        reasoning: ReasoningSyntax | None = None,
        calls: CallSyntax | None = None,
        tools: Sequence[Tool] = (),
        in_reasoning: bool = False,
        one_call: bool = False,
        stop: Sequence[str] = (),
    ) -> None:
        self.has_calls = False
        self._one_call = one_call
        self._reasoning = reasoning
        self._calls = calls
        self._tools = {tool.name: tool for tool in tools}
        self._enforced = any(tool.enforced for tool in tools)
        self._forgiving = calls is not None and not self._enforced
        self._openers = [calls.opener, *(calls.body_openers if self._forgiving else ())] if calls else []
        self._stops = StopStrings(stop)
        self._pending = ""
        self._parts: list[Part] = []
        self._ended = self._cut = False
        self._after_marker = in_reasoning
        self._has_text = False
        self._opening = ""  # what came before the open call's body: white space, and its opener if it has one
        self._drafter: Drafter | None = None  # of the open call
        self._searched = 0  # how much of the pending text has no closer that ends it
        # A state consumes what it can, and returns whether the next state should look at the rest.
        self._state: Callable[[], bool] = self._in_reasoning if in_reasoning else self._at_start

    @property
    def stop_string(self) -> str | None:
        return self._stops.found

    @property
    def complete(self) -> bool:
        """Whatever follows will be dropped."""
        return (self.has_calls and self._one_call) or self.stop_string is not None

    def feed(self, text: str, last: bool = False, cut: bool = False) -> list[Part]:
        """A reply is `cut` if a limit ended it. Nothing that it left unfinished is then taken for a slip."""
        self._pending += text
        self._ended, self._cut = last, cut
        while not self.complete and self._state():
            pass
        if last:
            self._release_text()
        parts, self._parts = self._parts, []
        return parts

    def draft(self) -> CallDraft | None:
        """Of the open call, if it has grown. Text that is held back would have to come before it."""
        drafter = self._drafter if self._state == self._in_call and not self._stops.held else None
        return drafter.draft(self._pending) if drafter and drafter.due(len(self._pending)) else None

    def _at_start(self) -> bool:
        if self._reasoning:
            opener, text = self._reasoning.opener + self._reasoning.label, self._pending.lstrip()
            if text.startswith(opener):
                return self._enter(self._in_reasoning, text.removeprefix(opener))
            if opener.startswith(text) and not self._ended:
                return False
        self._state = self._at_answer
        return True

    def _in_reasoning(self) -> bool:
        assert self._reasoning
        closer = self._reasoning.closer
        text, closed, rest = self._pending.partition(closer)
        if closed:
            self._emit(Reasoning, len(text.rstrip()))
            return self._enter(self._at_answer, rest)
        # Only the end shows whether a call in here was a draft, or the answer of a model that forgot the closer.
        openers = self._openers if self._forgiving and self._calls and not self._calls.leads_reply else []
        if not self._ended:
            draft = _first_of(text, openers)
            self._emit(Reasoning, len(text[: draft[0]].rstrip()) if draft else _settled_length(text, closer, *openers))
            return False
        start = 0
        for _ in range(0 if self._cut else _MOST_DRAFTS):
            if not (draft := _first_of(text, openers, start)):
                break
            parts = ReplyParser(None, self._calls, [*self._tools.values()]).feed(text[draft[0] :], last=True)
            if all(isinstance(part, ToolCall) for part in parts):
                self._emit(Reasoning, len(text[: draft[0]].rstrip()))
                return self._enter(self._in_text, text[draft[0] :])
            start = draft[0] + 1
        self._emit(Reasoning, len(text.rstrip()))
        return False

    def _at_answer(self) -> bool:
        head = re.sub(r"\s", "", self._pending.lstrip()[:80])
        marked = self._calls is not None and head.startswith(self._calls.opener)
        if self._forgiving and not marked and any(head.startswith(each[: len(head)]) for each in _BARE_OPENINGS):
            if not self._ended:
                return False
            if calls := bare_calls(self._pending, self._tools):
                return self._take(calls, "")
        self._state = self._in_text
        return True

    def _in_text(self) -> bool:
        calls, text = self._calls, self._pending
        if not calls or (calls.leads_reply and self._has_text):
            self._emit(Text, len(text))
            return False
        if not (found := _first_of(text, self._openers)):
            self._emit(Text, len(text) if self._ended else _settled_length(text, *self._openers))
            return False
        (start, opener), kept = found, len(text[: found[0]].rstrip())
        self._emit(Text, kept)
        if calls.leads_reply and self._has_text:
            return True
        body = start + (len(opener) if opener == calls.opener else 0)
        self._opening, self._pending, self._searched = text[kept:body], text[body:], 0
        self._state, self._drafter = self._in_call, Drafter(calls, self._tools)
        return True

    def _in_call(self) -> bool:
        assert self._calls
        closer, text = self._calls.closer, self._pending
        # A closer may stand inside an argument, so each is tried in turn.
        while closer and (end := text.find(closer, self._searched)) >= 0:
            self._searched = end + len(closer)
            if calls := self._parse(text[:end], self._forgiving):
                return self._take(calls, text[self._searched :])
        if not self._ended:
            return False
        if calls := self._parse(text, self._forgiving and not self._cut):
            return self._take(calls, "")
        if self._cut and self._enforced:  # it is surely a call, and no text
            return self._enter(self._in_text, "")
        # One character at least, so that the same opener is not found again.
        self._pending = self._opening + text
        self._emit(Text, len(self._opening) + (0 if self._opening.strip() else 1))
        self._state = self._in_text
        return True

    def _parse(self, body: str, forgiving: bool) -> list[ToolCall]:
        assert self._calls
        try:
            calls = self._calls.parse(body, self._tools, forgiving)
        except ValueError:
            return []
        return calls if self._opening.strip() or all(call.name in self._tools for call in calls) else []

    def _take(self, calls: list[ToolCall], rest: str) -> bool:
        self._release_text()
        self._parts += calls[:1] if self._one_call else calls
        self.has_calls = True
        return self._enter(self._in_text, rest)

    def _enter(self, state: Callable[[], bool], rest: str) -> bool:
        self._state, self._pending, self._after_marker = state, rest, True
        return True

    def _emit(self, kind: type[Text] | type[Reasoning], length: int) -> None:
        text, self._pending = self._pending[:length], self._pending[length:]
        if self._after_marker:
            text = text.lstrip()
        if not text:
            return
        self._after_marker = False
        self._has_text |= kind is Text
        if text := self._stops.add(text) if kind is Text else text:
            self._parts.append(kind(text))

    def _release_text(self) -> None:
        """What was held back as the possible beginning of a stop string."""
        if self._stops.held:
            self._parts.append(Text(self._stops.held))
            self._stops.held = ""
