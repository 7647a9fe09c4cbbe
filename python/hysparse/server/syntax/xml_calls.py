"""Qwen3-Coder's and MiMo's calls, whose values are bare text that only the tool's schema gives a type."""

import re
from collections.abc import Mapping
from typing import Any

from hysparse.server import json_text
from hysparse.server.conversation import Tool, ToolCall
from hysparse.server.errors import ApiError
from hysparse.server.syntax import schemas
from hysparse.server.syntax.calls import CallSyntax
from hysparse.server.syntax.lark import Lark, either, literal

_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>")
_PARAMETER = re.compile(r"\s*<parameter=([^>\n]+)>")
_VALUE_END = re.compile(r"</parameter>(?=\s*(?:<parameter=|</function>|$))")
_NEXT_PARAMETER = re.compile(r"(?<=\n)<parameter=([^>\n]+)>")
# They may yet turn out to be markup or a value's text.
_LAST_TAGS = re.compile(r"(?:\s*<[^<>]*>){0,3}\s*(?:<[^<>]*)?\Z")
_LONGEST_TAGS = 400


def _value(text: str) -> Any:
    """JSON, or a Python literal, which is how some templates write earlier calls."""
    try:
        return json_text.loads(text)
    except ValueError:
        return json_text.python_literal(text)


def _typed(text: str, schema: Any, tool: Tool) -> Any:
    """Text that could be a string is one, quotes and all, unless it spells a value of another type that is allowed."""
    if tool.enforced and not _is_bare(schema):
        return _value(text)
    types = schemas.types_of(schema, tool.parameters)
    choices = schemas.lookup(schema, "enum")
    if types == {"string"} or (isinstance(choices, list) and text in choices):
        return text
    try:
        value = _value(text)
    except ValueError:
        return text
    if isinstance(value, str) or ("string" in types and not types & schemas.types_of_value(value)):
        return text
    return value


def _is_bare(schema: Any) -> bool:
    """Whether a grammar has the value written as it is. Any other is enforced as JSON."""
    return schemas.is_simple(schema, "string") or bool(schemas.string_choices(schema))


class Xml(CallSyntax):
    """<tool_call><function=f><parameter=a>1</parameter></function></tool_call>"""

    name = "XML"
    opener = "<tool_call>"
    closer = "</tool_call>"
    body_openers = ("<function=",)

    def __init__(self, padding: str) -> None:
        self._padding = padding  # around each value, and no part of it

    def parse(self, body: str, tools: Mapping[str, Tool], forgiving: bool) -> list[ToolCall]:
        function = _FUNCTION.match(body)
        if not function:
            raise ValueError("a call needs a function")
        tool, body = tools.get(function[1], Tool(function[1])), body.rstrip()
        if body.endswith("</function>"):
            body = body.removesuffix("</function>")
        elif not forgiving or not body.endswith(("</parameter>", function[0].strip())):
            raise ValueError("the function is not closed")
        arguments, position = {}, function.end()
        while parameter := _PARAMETER.match(body, position):
            end, position = self._value_end(body, parameter.end(), tool, forgiving)
            text = body[parameter.end() : end].removeprefix(self._padding).removesuffix(self._padding)
            arguments[parameter[1]] = _typed(text, schemas.lookup(tool.parameters, "properties", parameter[1]), tool)
        if body[position:].strip():
            raise ValueError("text follows the parameters")
        return [ToolCall(function[1], arguments)]

    def parse_beginning(self, body: str, tools: Mapping[str, Tool]) -> ToolCall:
        if not (function := _FUNCTION.match(body)) or function[1] not in tools:
            raise ValueError("the function is not named")
        unsure = _LAST_TAGS.search(body, max(function.end(), len(body) - _LONGEST_TAGS))
        settled = body[: unsure.start() if unsure else len(body)]
        if not _PARAMETER.match(settled, function.end()):
            return ToolCall(function[1], {})
        (call,) = self.parse(f"{settled}</parameter></function>", tools, not tools[function[1]].enforced)
        # Any other value has no type until it ends.
        last, tool = [*call.arguments][-1], tools[call.name]
        schema = schemas.lookup(tool.parameters, "properties", last)
        if schemas.types_of(schema, tool.parameters) != {"string"} or (tool.enforced and not _is_bare(schema)):
            call.arguments[last] = None
        return call

    def _value_end(self, body: str, start: int, tool: Tool, forgiving: bool) -> tuple[int, int]:
        """Where the value ends, and where what follows it begins."""
        closer = _VALUE_END.search(body, start)
        end = closer.start() if closer else len(body)
        # Without its closing tag, it ends at a line that opens a parameter of the tool that is given nowhere else.
        for other in _NEXT_PARAMETER.finditer(body, start, end) if forgiving else ():
            if schemas.lookup(tool.parameters, "properties", other[1]) is not None and body.count(other[0]) == 1:
                return other.start() - (not self._padding), other.start()
        if closer:
            return end, closer.end()
        if not forgiving or not body.endswith("\n"):
            raise ValueError("a parameter is not closed")
        return end - (not self._padding), end

    def body_grammar(self, lark: Lark, tool: Tool) -> str:
        properties = schemas.properties_of(tool.parameters)
        if properties is None:
            raise ApiError(f"the parameters of {tool.name} must be plain properties to be enforced with this model")
        parts = [literal(f"\n<function={tool.name}>\n")]
        for name, schema, required in properties:
            head = literal(f"<parameter={name}>{self._padding}")
            parts.append(rf'({head} {self._value_grammar(lark, schema, tool)} "\n"){"" if required else "?"}')
        return " ".join([*parts, literal("</function>\n")])

    def _value_grammar(self, lark: Lark, schema: Any, tool: Tool) -> str:
        if schemas.is_simple(schema, "string"):
            return lark.text_through("</parameter>")
        end = f"{self._padding}</parameter>"
        if choices := schemas.string_choices(schema):
            return either(literal(choice + end) for choice in choices)
        return f"{lark.json(schema, tool.parameters)} {literal(end)}"
