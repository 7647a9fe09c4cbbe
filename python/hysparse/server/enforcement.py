"""How much of a tool's schema a grammar holds the model to."""

import functools
import json
from dataclasses import replace
from typing import Any

from llguidance import LLMatcher

from hysparse.server.conversation import Tool
from hysparse.server.errors import ApiError
from hysparse.server.syntax import schemas
from hysparse.server.syntax.calls import CallSyntax
from hysparse.server.syntax.lark import Lark


def enforced(tool: Tool, syntax: CallSyntax) -> Tool:
    """All of a strict tool's schema, or a refusal. Of any other, each parameter that can be, and the rest's types."""
    return _enforced(tool.name, json.dumps(tool.parameters), tool.strict, syntax)


@functools.lru_cache(maxsize=256)
def _enforced(name: str, schema_text: str, strict: bool, syntax: CallSyntax) -> Tool:
    root = json.loads(schema_text)
    tool = Tool(name, "", root, strict, enforced=True)
    problem = _problem(tool, syntax) if root.get("type") == "object" else "it is not of an object"
    if not problem:
        return tool
    if strict:
        raise ApiError(f"the schema of the tool {name} cannot be enforced: {problem}")

    def enforceable(schema: Any) -> Any:
        whole = schemas.standalone(schema, root)
        alone = replace(tool, parameters={"type": "object", "properties": {"value": whole}})
        if not _problem(alone, syntax):
            return whole
        types = sorted(schemas.types_of(schema, root) & schemas.JSON_TYPES)
        return {"type": types[0] if len(types) == 1 else types} if types else {}

    listed, required = schemas.lookup(root, "properties"), schemas.lookup(root, "required")
    properties = {key: enforceable(schema) for key, schema in listed.items()} if isinstance(listed, dict) else {}
    required = [key for key in properties if isinstance(required, list) and key in required]
    return replace(tool, parameters={"type": "object", "properties": properties, "required": required})


def _problem(tool: Tool, syntax: CallSyntax) -> str:
    lark = Lark({})
    try:
        source = lark.source(syntax.body_grammar(lark, tool))
    except ApiError as error:
        return str(error)
    return LLMatcher.validate_grammar(LLMatcher.grammar_from_lark(source)).partition("\n")[0][:300]
