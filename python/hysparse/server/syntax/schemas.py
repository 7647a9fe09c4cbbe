"""Reads the simple JSON schemas, for the syntaxes that do not write their arguments as JSON.

Whatever is not simple is left to llguidance, as JSON in place.
"""

import json
import zlib
from typing import Any, NamedTuple

from hysparse.server.json_text import Json

_ANNOTATIONS = {"$comment", "$defs", "$schema", "default", "definitions", "description", "examples", "title"}
_TYPES_OF_VALUE = {
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    str: {"string"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}
JSON_TYPES = set().union(*_TYPES_OF_VALUE.values())


class Property(NamedTuple):
    name: str
    schema: Any
    required: bool


def is_simple(schema: Any, kind: str, *keywords: str) -> bool:
    """Whether the schema has this type, and constrains it by these keywords at most."""
    return (
        isinstance(schema, dict) and schema.get("type") == kind and schema.keys() <= {"type", *keywords, *_ANNOTATIONS}
    )


def string_choices(schema: Any) -> list[str]:
    choices = schema.get("enum") if is_simple(schema, "string", "enum") else None
    return choices if isinstance(choices, list) and all(isinstance(choice, str) for choice in choices) else []


def properties_of(schema: Any) -> list[Property] | None:
    """None unless the schema is just a list of named properties."""
    if not is_simple(schema, "object", "properties", "required", "additionalProperties"):
        return None
    properties, required = schema.get("properties", {}), schema.get("required", [])
    if not isinstance(properties, dict) or not isinstance(required, list):
        return None
    if not all(isinstance(name, str) and name in properties for name in required):
        return None
    return [Property(name, value, name in required) for name, value in properties.items()]


def types_of_value(value: Any) -> set[str]:
    return _TYPES_OF_VALUE[type(value)]


def standalone(schema: Any, root: Json) -> Any:
    """A part of `root` that carries the rest along, if it refers to any. Its references then hold anywhere."""
    if '"$ref"' not in json.dumps(schema):
        return schema
    name = f"urn:hysparse:{zlib.crc32(json.dumps(root).encode())}"

    def pointed(part: Any) -> Any:
        if isinstance(part, dict):
            local = isinstance(part.get("$ref"), str) and part["$ref"].startswith("#")
            return {key: pointed(value) for key, value in part.items()} | (
                {"$ref": name + part["$ref"]} if local else {}
            )
        return [*map(pointed, part)] if isinstance(part, list) else part

    return {"allOf": [pointed(schema)], "$defs": {"root": {**root, "$id": name}}}


def types_of(schema: Any, root: Json) -> set[str]:
    """The types that the schema names or lists values of, through unions and references."""
    types: set[str] = set()
    pending, followed = [schema], set()
    while pending:
        part = pending.pop()
        if isinstance(part, list):
            pending += part
        elif isinstance(part, str):
            types.add(part)
        elif isinstance(part, dict):
            pending += [part.get(key) for key in ("type", "anyOf", "oneOf", "allOf")]
            values = [part["const"]] if "const" in part else part.get("enum")
            types.update(*map(types_of_value, values if isinstance(values, list) else []))
            reference = part.get("$ref")
            if isinstance(reference, str) and reference not in followed:
                followed.add(reference)
                pending.append(lookup(root, *reference.split("/")[1:]))
    return types


def lookup(value: Any, *path: str) -> Any:
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value
