"""Harmony's calls and reasoning, which are messages of their own."""

from collections.abc import Mapping, Sequence

from hysparse.server.conversation import Tool, ToolCall
from hysparse.server.events import CallDraft, Part, Reasoning, Text
from hysparse.server.syntax.calls import CallSyntax, Drafter
from hysparse.server.syntax.json_calls import begun_call, json_values
from hysparse.server.syntax.lark import Lark, either, literal
from hysparse.text.decoder import StopStrings
from hysparse.text.harmony import CHANNEL, CONSTRAIN, MARKERS, MESSAGE, Messages, Piece


class Harmony(CallSyntax):
    """<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"a": 1}<|call|>"""

    name = "Harmony"
    opener = CHANNEL
    inner_markers = MARKERS

    def parse(self, body: str, tools: Mapping[str, Tool], forgiving: bool) -> list[ToolCall]:
        name, _, text = body.partition(MESSAGE)
        (arguments,) = json_values(text.strip() or "{}", forgiving)
        if not isinstance(arguments, dict):
            raise ValueError("arguments must be an object")
        return [ToolCall(name, arguments)]

    def parse_beginning(self, body: str, tools: Mapping[str, Tool]) -> ToolCall:
        name, _, text = body.partition(MESSAGE)
        return begun_call(name, text)

    def body_grammar(self, lark: Lark, tool: Tool) -> str:
        """The model puts the recipient after the channel, and the template before it."""
        recipient, channel = literal(f" to=functions.{tool.name}"), lark.markup(f"{CHANNEL}commentary")
        header = f'({channel} {recipient} | {recipient} {channel}) (" " ({lark.markup(CONSTRAIN)})? "json")?'
        return f"{header} {lark.markup(MESSAGE)} {lark.json(tool.parameters)}"

    def grammar(self, lark: Lark, tools: Sequence[Tool], parallel: bool) -> str:
        return either(self.body_grammar(lark, tool) for tool in tools)


class HarmonyParser:
    """As `ReplyParser`. A call ends the reply."""

    def __init__(self, tools: Sequence[Tool], in_answer: bool = False, stop: Sequence[str] = ()) -> None:
        self.has_calls = False
        self._tools = {tool.name: tool for tool in tools}
        self._enforced = any(tool.enforced for tool in tools)
        self._messages = Messages(in_answer)
        self._stops = StopStrings(stop)
        self._recipient = self._arguments = ""  # of the open call
        self._drafter = Drafter(Harmony(), self._tools)
        self._gaps: dict[type[Part], str] = {}  # what parts a message from the earlier one of its kind

    @property
    def stop_string(self) -> str | None:
        return self._stops.found

    @property
    def complete(self) -> bool:
        return self.has_calls or self.stop_string is not None

    def feed(self, text: str, last: bool = False, cut: bool = False) -> list[Part]:
        parts: list[Part] = []
        for piece in self._messages.feed(text, last):
            if self.complete:
                break
            if piece.recipient is None:
                parts += self._say(Reasoning if piece.is_reasoning else Text, piece)
                continue
            self._recipient = piece.recipient
            self._arguments += piece.text
            if piece.ends_message:
                parts += self._call(piece.recipient, cut)
        return [*parts, *self._held_text()] if last else parts

    def draft(self) -> CallDraft | None:
        due = self._arguments and not self._stops.held and self._drafter.due(len(self._arguments))
        return self._drafter.draft(self._recipient + MESSAGE + self._arguments) if due else None

    def _say(self, kind: type[Text] | type[Reasoning], piece: Piece) -> list[Part]:
        text = piece.text
        if text:
            text, self._gaps[kind] = self._gaps.get(kind, "") + text, ""
        if piece.ends_message and kind in self._gaps:
            self._gaps[kind] = "\n\n"
        text = self._stops.add(text) if kind is Text else text
        return [kind(text)] if text else []

    def _call(self, name: str, cut: bool) -> list[Part]:
        """One that does not parse, or that nobody asked for, stays text."""
        text, self._arguments, self._drafter = self._arguments, "", Drafter(Harmony(), self._tools)
        try:
            calls = Harmony().parse(name + MESSAGE + text, self._tools, not (self._enforced or cut))
        except ValueError:
            calls = []
        if cut and not text.strip():
            return []
        if not calls or not self._tools:
            return [] if cut and self._enforced else self._say(Text, Piece(text, ends_message=True))
        self.has_calls = True
        return [*self._held_text(), *calls]

    def _held_text(self) -> list[Part]:
        held, self._stops.held = self._stops.held, ""
        return [Text(held)] if held else []
