"""The syntaxes whose arguments are JSON."""

from collections.abc import Mapping, Sequence
from typing import Any

from hysparse.server import json_text
from hysparse.server.conversation import Tool, ToolCall
from hysparse.server.syntax.calls import CallSyntax
from hysparse.server.syntax.lark import Lark, either, literal


def _call(value: Any) -> ToolCall:
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        raise ValueError("a call needs a name")
    arguments = value.get("arguments", value.get("parameters")) or {}
    if isinstance(arguments, str):
        arguments = json_text.loads(arguments)
    if not isinstance(arguments, dict):
        raise ValueError("arguments must be an object")
    return ToolCall(value["name"], arguments)


def _object_grammar(lark: Lark, tool: Tool, key: str) -> str:
    """A call's object after its opening brace."""
    head = f'"name": {literal(tool.name)}, "{key}": '
    return f'{literal(head)} {lark.json(tool.parameters)} "}}"'


class Hermes(CallSyntax):
    """<tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>"""

    name = "Hermes JSON"
    opener = "<tool_call>"
    closer = "</tool_call>"

    def parse(self, body: str, tools: Mapping[str, Tool]) -> list[ToolCall]:
        return [_call(json_text.loads(body))]

    def body_grammar(self, lark: Lark, tool: Tool) -> str:
        return rf'"\n{{" {_object_grammar(lark, tool, "arguments")} "\n"'


class Llama(CallSyntax):
    """{"name": "f", "parameters": {"a": 1}}, as the whole reply"""

    name = "Llama 3 JSON"
    opener = "{"
    leads_reply = True

    def parse(self, body: str, tools: Mapping[str, Tool]) -> list[ToolCall]:
        value = json_text.loads(self.opener + body)
        call = _call(value)
        if call.name not in tools or not value.keys() & {"parameters", "arguments"}:
            raise ValueError("this is an answer in JSON")
        return [call]

    def body_grammar(self, lark: Lark, tool: Tool) -> str:
        return _object_grammar(lark, tool, "parameters")

    def grammar(self, lark: Lark, tools: Sequence[Tool], parallel: bool) -> str:
        return super().grammar(lark, tools, parallel=False)


class MistralList(CallSyntax):
    """[TOOL_CALLS][{"name": "f", "arguments": {"a": 1}}]"""

    name = "Mistral JSON"
    opener = "[TOOL_CALLS]"

    def parse(self, body: str, tools: Mapping[str, Tool]) -> list[ToolCall]:
        values = json_text.loads(body)
        if not isinstance(values, list) or not values:
            raise ValueError("calls must be a list")
        return [_call(value) for value in values]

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

    def parse(self, body: str, tools: Mapping[str, Tool]) -> list[ToolCall]:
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

    def body_grammar(self, lark: Lark, tool: Tool) -> str:
        call_id = f"({lark.markup('[CALL_ID]')} /[a-zA-Z0-9]{{9}}/)?"
        return f"{literal(tool.name)} {call_id} {lark.markup('[ARGS]')} {lark.json(tool.parameters)}"
