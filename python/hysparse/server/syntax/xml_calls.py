"""Qwen3-Coder's and MiMo's calls, whose values are bare text that only the tool's schema gives a type."""

import ast
import re
from collections.abc import Mapping
from typing import Any

from hysparse.server import json_text
from hysparse.server.conversation import Tool, ToolCall
from hysparse.server.errors import ApiError
from hysparse.server.json_text import Json
from hysparse.server.syntax import schemas
from hysparse.server.syntax.calls import CallSyntax
from hysparse.server.syntax.lark import Lark, either, literal

_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>")
_PARAMETER = re.compile(r"\s*<parameter=([^>\n]+)>(.*?)</parameter>(?=\s*(?:<parameter=|</function>))", re.DOTALL)
_TYPES_OF_VALUE = {
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    str: {"string"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}


def _value(text: str) -> Any:
    """JSON, or a Python literal, which is how some templates write earlier calls."""
    try:
        return json_text.loads(text)
    except ValueError:
        try:
            return json_text.loads(json_text.dumps(ast.literal_eval(text.strip())))
        except (SyntaxError, TypeError, MemoryError, RecursionError):
            raise ValueError("not a literal") from None


def _typed(text: str, schema: Any, root: Json) -> Any:
    if schemas.is_simple(schema, "string") or schemas.string_choices(schema):
        return text
    try:
        value = _value(text)
    except ValueError:
        return text
    types = schemas.types_of(schema, root)
    return text if "string" in types and not types & _TYPES_OF_VALUE[type(value)] else value


class Xml(CallSyntax):
    """<tool_call><function=f><parameter=a>1</parameter></function></tool_call>"""

    name = "XML"
    opener = "<tool_call>"
    closer = "</tool_call>"

    def __init__(self, padding: str) -> None:
        self._padding = padding  # around each value, and no part of it

    def parse(self, body: str, tools: Mapping[str, Tool]) -> list[ToolCall]:
        function = _FUNCTION.match(body)
        if not function:
            raise ValueError("a call needs a function")
        root = tools[function[1]].parameters if function[1] in tools else {}
        arguments, position = {}, function.end()
        while parameter := _PARAMETER.match(body, position):
            text = parameter[2].removeprefix(self._padding).removesuffix(self._padding)
            arguments[parameter[1]] = _typed(text, schemas.lookup(root, "properties", parameter[1]), root)
            position = parameter.end()
        if body[position:].strip() != "</function>":
            raise ValueError("the function is not closed")
        return [ToolCall(function[1], arguments)]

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
