"""The syntaxes whose arguments are JSON."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from hysparse.server import json_text
from hysparse.server.conversation import Tool, ToolCall
from hysparse.server.syntax.calls import CallSyntax
from hysparse.server.syntax.lark import Lark, either, literal

_BETWEEN_CALLS = re.compile(r"(?:[\s,;]|<tool_call>)*")
_CALL_HEAD = re.compile(r'\s*\[?\s*\{\s*"name"\s*:\s*"([^"]*)"\s*,\s*"(?:arguments|parameters)"\s*:')
_SPARE_CLOSERS = re.compile(r"[\s}\]]*")
_FENCE = re.compile(r"\s*```(?:json)?(.*)```\s*", re.DOTALL)


def json_values(text: str, forgiving: bool) -> list[Any]:
    """One value. If `forgiving`: several, in a fence, in Python's spelling, or with a last brace too few or many."""
    if not forgiving:
        return [json_text.loads(text)]
    text, end = fenced[1] if (fenced := _FENCE.fullmatch(text)) else text, 0
    values: list[Any] = []
    while (start := _BETWEEN_CALLS.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        if values and _SPARE_CLOSERS.fullmatch(text, start):
            break
        try:
            value, end = json_text.load_at(text, start)
        except ValueError:
            rest, end = text[start:].rstrip(), len(text)
            try:
                value = json_text.loads(rest + "}") if rest.endswith("}") else json_text.python_literal(rest)
            except ValueError:
                value = json_text.python_literal(rest)
        values.append(value)
    return values


def _calls(text: str, forgiving: bool) -> list[Any]:
    values = [
        each for value in json_values(text, forgiving) for each in (value if isinstance(value, list) else [value])
    ]
    if not values:
        raise ValueError("there is no call")
    return values


def _known_calls(values: list[Any], tools: Mapping[str, Tool]) -> list[ToolCall]:
    """With no marker, only a tool's name and arguments tell a call from an answer in JSON."""
    calls = [*map(_call, values)]
    if not all(
        call.name in tools and value.keys() & {"parameters", "arguments"}
        for call, value in zip(calls, values, strict=True)
    ):
        raise ValueError("this is an answer in JSON")
    return calls


def bare_calls(reply: str, tools: Mapping[str, Tool]) -> list[ToolCall]:
    """Those of a reply that is nothing but calls in JSON, whatever syntax the model should have used."""
    try:
        return _known_calls(_calls(reply, forgiving=True), tools)
    except ValueError:
        return []


def _call(value: Any) -> ToolCall:
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        raise ValueError("a call needs a name")
    arguments = value.get("arguments", value.get("parameters")) or {}
    if isinstance(arguments, str):
        arguments = json_text.loads(arguments)
    if not isinstance(arguments, dict):
        raise ValueError("arguments must be an object")
    return ToolCall(value["name"], arguments)


def _begun_object(text: str) -> ToolCall:
    """Only in the usual order of its keys."""
    if not (head := _CALL_HEAD.match(text)):
        raise ValueError("the arguments have not begun")
    return begun_call(head[1], text[head.end() :])


def begun_call(name: str, arguments: str) -> ToolCall:
    if not isinstance(value := json_text.load_beginning(arguments), dict):
        raise ValueError("arguments must be an object")
    return ToolCall(name, value)


def _object_grammar(lark: Lark, tool: Tool, key: str) -> str:
    """A call's object after its opening brace."""
    head = f'"name": {literal(tool.name)}, "{key}": '
    return f'{literal(head)} {lark.json(tool.parameters)} "}}"'


class Hermes(CallSyntax):
    """<tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>"""

    name = "Hermes JSON"
    opener = "<tool_call>"
    closer = "</tool_call>"

    def parse(self, body: str, tools: Mapping[str, Tool], forgiving: bool) -> list[ToolCall]:
        return [*map(_call, _calls(body, forgiving))]

    def parse_beginning(self, body: str, tools: Mapping[str, Tool]) -> ToolCall:
        return _begun_object(body)

    def body_grammar(self, lark: Lark, tool: Tool) -> str:
        return rf'"\n{{" {_object_grammar(lark, tool, "arguments")} "\n"'


class Llama(CallSyntax):
    """{"name": "f", "parameters": {"a": 1}}, as the whole reply"""

    name = "Llama 3 JSON"
    opener = "{"
    leads_reply = True

    def parse(self, body: str, tools: Mapping[str, Tool], forgiving: bool) -> list[ToolCall]:
        return _known_calls(_calls(self.opener + body, forgiving), tools)

    def parse_beginning(self, body: str, tools: Mapping[str, Tool]) -> ToolCall:
        return _begun_object(self.opener + body)

    def body_grammar(self, lark: Lark, tool: Tool) -> str:
        return _object_grammar(lark, tool, "parameters")

    def grammar(self, lark: Lark, tools: Sequence[Tool], parallel: bool) -> str:
        return super().grammar(lark, tools, parallel=False)


class MistralList(CallSyntax):
    """[TOOL_CALLS][{"name": "f", "arguments": {"a": 1}}]"""

    name = "Mistral JSON"
    opener = "[TOOL_CALLS]"

    def parse(self, body: str, tools: Mapping[str, Tool], forgiving: bool) -> list[ToolCall]:
        return [*map(_call, _calls(body, forgiving))]

    def parse_beginning(self, body: str, tools: Mapping[str, Tool]) -> ToolCall:
        return _begun_object(body)

    def body_grammar(self, lark: Lark, tool: Tool) -> str:
        return f'"{{" {_object_grammar(lark, tool, "arguments")}'

    def grammar(self, lark: Lark, tools: Sequence[Tool], parallel: bool) -> str:
        call = lark.rule(either(self.body_grammar(lark, tool) for tool in tools))
        more = f'(", " {call})*' if parallel else ""
        return f'" "? "[" {call} {more} "]"'


class Mistral(CallSyntax):
    """[TOOL_CALLS]f[ARGS]{"a": 1}, in some versions with [CALL_ID]id after the name"""

    name = "Mistral"
    opener = "[TOOL_CALLS]"
    inner_markers = ("[CALL_ID]", "[ARGS]")

    def parse(self, body: str, tools: Mapping[str, Tool], forgiving: bool) -> list[ToolCall]:
        calls = []
        while True:
            head, _, rest = body.partition("[ARGS]")
            arguments, end = json_text.load_at(rest.lstrip(), 0)
            calls.append(_call({"name": head.partition("[CALL_ID]")[0].strip(), "arguments": arguments}))
            body = rest.lstrip()[end:].strip()
            if not body:
                return calls
            if not body.startswith(self.opener):
                raise ValueError("text follows the arguments")
            body = body.removeprefix(self.opener)

    def parse_beginning(self, body: str, tools: Mapping[str, Tool]) -> ToolCall:
        head, _, rest = body.partition("[ARGS]")
        return begun_call(head.partition("[CALL_ID]")[0].strip(), rest)

    def body_grammar(self, lark: Lark, tool: Tool) -> str:
        call_id = f"({lark.markup('[CALL_ID]')} /[a-zA-Z0-9]{{9}}/)?"
        return f"{literal(tool.name)} {call_id} {lark.markup('[ARGS]')} {lark.json(tool.parameters)}"
