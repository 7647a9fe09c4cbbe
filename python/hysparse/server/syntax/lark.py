"""Builds grammars in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from llguidance import gbnf_to_lark, regex_to_lark

from hysparse.server.conversation import Shape
from hysparse.server.errors import ApiError
from hysparse.server.json_text import Json
from hysparse.server.syntax import schemas

ANY_TEXT = "/(?s:.*)/"
GAP = r"/[ \n]{1,4}/?"

# One optional space after a separator, and no other: a model cannot pad its answer for ever.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def either(options: Iterable[str]) -> str:
    return f"({' | '.join(options)})"


class Lark:
    """Collects rules. Each method returns an expression to use in others."""

    def __init__(self, special_tokens: Mapping[str, int]) -> None:
        self._special_tokens = special_tokens
        self._names: dict[tuple[str, str], str] = {}

    def source(self, start: str) -> str:
        rules = [f"{name}{options}: {body}" for (body, options), name in self._names.items()]
        return "\n".join([f"start: {start}", *rules])

    def rule(self, body: str, options: str = "") -> str:
        return self._names.setdefault((body, options), f"rule_{len(self._names)}")

    def terminal(self, body: str) -> str:
        return self._names.setdefault((body, ""), f"TERMINAL_{len(self._names)}")

    def markup(self, text: str) -> str:
        """The text, with each tag in it as its special token where the tokenizer has one."""
        pieces = filter(None, re.split(r"(<[^<>]+>|\[[A-Z_/]+\])", text))
        tokens = self._special_tokens
        return " ".join(f"<[{tokens[piece]}]>" if piece in tokens else literal(piece) for piece in pieces)

    def text_without(self, *markers: str) -> str:
        return self.terminal(f"{ANY_TEXT} & ~({ANY_TEXT} {either(map(literal, markers))} {ANY_TEXT})")

    def text_through(self, marker: str) -> str:
        """Any text, up to and including the first marker."""
        if marker in self._special_tokens:
            return f"{self.text_without(marker)} {self.markup(marker)}"
        return self.rule(f"{ANY_TEXT} {literal(marker)}", "[lazy]")

    def json(self, schema: Any, root: Json | None = None) -> str:
        """JSON that follows the schema, which may refer to parts of `root`."""
        whole = schemas.standalone(schema, root) if root else schema
        whole = whole if isinstance(whole, dict) else {"allOf": [whole]}
        return self.rule(f"%json {json.dumps({**whole, 'x-guidance': _JSON_STYLE})}")

    def shaped(self, shape: Shape) -> str:
        if shape.kind == "json":
            return self.json(shape.value)
        if shape.kind == "regex":
            return self.terminal(f"/{regex_to_lark(shape.value)}/")
        if shape.kind == "choice":
            if not shape.value:
                raise ApiError("the list of choices is empty")
            return self.terminal(either(map(literal, shape.value)))
        try:
            return self.rule(f"%lark {{\n{gbnf_to_lark.any_to_lark(shape.value)}\n}}")
        except Exception as error:  # the converter raises nothing narrower
            raise ApiError(f"the grammar cannot be read: {error!s:.300}") from None
