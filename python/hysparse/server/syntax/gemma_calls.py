"""Gemma 4's calls: like JSON, but keys are bare, and strings stand unescaped between special tokens."""

import re
from collections.abc import Mapping
from typing import Any

from hysparse.server import json_text
from hysparse.server.conversation import Tool, ToolCall
from hysparse.server.json_text import Json
from hysparse.server.syntax import schemas
from hysparse.server.syntax.calls import CallSyntax
from hysparse.server.syntax.json_calls import begun_call, json_values
from hysparse.server.syntax.lark import Lark, either, literal

_QUOTE = '<|"|>'
_BARE_KEY = r'[^\s{}\[\],:"<][^{}\[\],:"<]{0,200}'
_CALL = re.compile(r"\s*call:([^\s{]+)\s*(\{.*)", re.DOTALL)
_NOT_JSON = re.compile(rf'<\|"\|>(.*?)<\|"\|>|("(?:[^"\\]|\\.)*")|(?<=[{{,])\s*({_BARE_KEY})(?=:)|None', re.DOTALL)


def _as_json(match: re.Match[str]) -> str:
    """A JSON string passes unchanged. Some templates write null as None, the one match with no group."""
    string, json_string, key = match.groups()
    return json_string or json_text.dumps(key.strip() if key else string)


class Gemma(CallSyntax):
    """<|tool_call>call:f{a:1,b:<|"|>text<|"|>}<tool_call|>"""

    name = "Gemma 4"
    opener = "<|tool_call>"
    closer = "<tool_call|>"
    inner_markers = (_QUOTE,)

    def parse(self, body: str, tools: Mapping[str, Tool], forgiving: bool) -> list[ToolCall]:
        call = _CALL.match(body)
        if not call:
            raise ValueError("a call needs a name and arguments")
        (arguments,) = json_values(_NOT_JSON.sub(_as_json, call[2]), forgiving)
        return [ToolCall(call[1], arguments)]

    def parse_beginning(self, body: str, tools: Mapping[str, Tool]) -> ToolCall:
        if not (call := _CALL.match(body)):
            raise ValueError("the arguments have not begun")
        text, bracket, rest = call[2].rpartition("<")
        text = text if bracket and rest != _QUOTE[1:] and _QUOTE[1:].startswith(rest) else call[2]
        return begun_call(call[1], _NOT_JSON.sub(_as_json, text + _QUOTE * (text.count(_QUOTE) % 2)))

    def body_grammar(self, lark: Lark, tool: Tool) -> str:
        return f"{literal('call:' + tool.name)} {_value_grammar(lark, tool.parameters, tool.parameters)}"


def _value_grammar(lark: Lark, schema: Any, root: Json) -> str:
    quote = lark.markup(_QUOTE)
    if schemas.is_simple(schema, "string"):
        return f"{quote} {lark.text_through(_QUOTE)}"
    if choices := schemas.string_choices(schema):
        return f"{quote} {either(map(literal, choices))} {quote}"
    if schemas.is_simple(schema, "array", "items"):
        item = lark.rule(_value_grammar(lark, schema.get("items", {}), root))
        return f'"[" ({item} ("," {item})*)? "]"'
    properties = schemas.properties_of(schema)
    if properties and all(re.fullmatch(_BARE_KEY, name) for name, _, _ in properties):
        return f'"{{" {_properties_grammar(lark, properties, root)} "}}"'
    return lark.json(schema, root)


def _properties_grammar(lark: Lark, properties: list[schemas.Property], root: Json) -> str:
    """Sorted, as the template writes them. Any that only optional ones precede may come first."""
    starts: list[str] = []
    rest, all_optional = "", "?"
    for name, schema, required in sorted(properties, key=lambda item: item.name.lower(), reverse=True):
        member = lark.rule(f"{literal(name + ':')} {_value_grammar(lark, schema, root)}")
        if required:
            starts, all_optional = [], ""
        starts.append(f"{member} {rest}")
        rest = lark.rule(f'("," {member}){"" if required else "?"} {rest}')
    return either(starts) + all_optional
