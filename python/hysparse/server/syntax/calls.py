"""What a syntax of tool calls must say about itself."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

from hysparse.server import json_text
from hysparse.server.conversation import Tool, ToolCall
from hysparse.server.events import CallDraft
from hysparse.server.syntax.lark import GAP, Lark, either


class CallSyntax(ABC):
    name: str
    opener: str
    closer = ""  # with none, calls run to the end of the reply
    inner_markers: tuple[str, ...] = ()  # which may be special tokens, like the two above
    body_openers: tuple[str, ...] = ()  # how a call begins when the model forgets its opener
    leads_reply = False  # the opener counts only as the reply's first text

    @abstractmethod
    def parse(self, body: str, tools: Mapping[str, Tool], forgiving: bool) -> list[ToolCall]:
        """Reads what stands between the opener and the closer. Raises ValueError if that is no call.

        If `forgiving`, the model has finished it, though perhaps with one of the slips that models make.
        """

    @abstractmethod
    def parse_beginning(self, body: str, tools: Mapping[str, Tool]) -> ToolCall:
        """The first call of an unfinished body, once its name is whole. Else raises ValueError.

        Only its last value may still change, and a string only by growing.
        """

    @abstractmethod
    def body_grammar(self, lark: Lark, tool: Tool) -> str:
        """What may stand between the opener and the closer."""

    def grammar(self, lark: Lark, tools: Sequence[Tool], parallel: bool) -> str:
        """One call or several, from just after the first opener."""
        call = lark.rule(f"{either(self.body_grammar(lark, tool) for tool in tools)} {lark.markup(self.closer)}")
        return f"{call} ({GAP} {lark.markup(self.opener)} {call})*" if parallel else call


class Drafter:
    """Reads a call again and again while it is written, but so seldom that the time stays linear."""

    def __init__(self, syntax: CallSyntax, tools: Mapping[str, Tool]) -> None:
        self._syntax = syntax
        self._tools = tools
        self._next_length = 0

    def due(self, length: int) -> bool:
        if length < self._next_length:
            return False
        self._next_length = length + 1 + length // 128
        return True

    def draft(self, body: str) -> CallDraft | None:
        try:
            call = self._syntax.parse_beginning(body, self._tools)
        except ValueError:
            return None
        return CallDraft(call.name, json_text.dump_beginning(call.arguments)) if call.name in self._tools else None
