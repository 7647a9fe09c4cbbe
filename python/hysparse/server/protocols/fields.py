"""The parts of a request that the protocols have in common, and their limits."""

from collections.abc import Callable
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, Field, ValidationError, model_validator

from hysparse._native import MAX_TOP_LOGPROBS
from hysparse.server.conversation import Tool
from hysparse.server.errors import ApiError
from hysparse.server.json_text import Json

MAX_CHOICES = 128
MAX_MESSAGES = 1 << 15
MAX_TOOLS = 1 << 10

T = TypeVar("T")


def at_most(count: int) -> Callable[[Any], Any]:
    """Refuses a list or an object before any of its items is looked at."""

    def check(value: Any) -> Any:
        if isinstance(value, list | dict) and len(value) > count:
            raise ValueError(f"may have at most {count} items, not {len(value)}")
        return value

    return check


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def no_limit(value: Any) -> Any:
    return None if value == -1 else value


Many = Annotated[list[T], Field(fail_fast=True)]  # else each bad item makes an error of its own
Items = Annotated[list[T], Field(fail_fast=True), BeforeValidator(at_most(MAX_MESSAGES))]
Tools = Annotated[list[T], Field(fail_fast=True), BeforeValidator(at_most(MAX_TOOLS))]
TokenId = Annotated[int, Field(ge=0, lt=2**31)]
TokenCount = Annotated[Annotated[int, Field(ge=1, lt=2**63)] | None, BeforeValidator(no_limit)]
Choices = Annotated[int, Field(ge=1, le=MAX_CHOICES)]
TopLogprobs = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
ToolName = Annotated[str, Field(pattern=r"^[\w.:/-]+$", max_length=256)]
StopStrings = Annotated[Many[Annotated[str, Field(max_length=1024)]], Field(max_length=64), BeforeValidator(_listed)]


class Fields(BaseModel):
    """Unknown fields are ignored, and null is the same as absent."""

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, data: Any) -> Any:
        return {key: value for key, value in data.items() if value is not None} if isinstance(data, dict) else data


FieldsT = TypeVar("FieldsT", bound=Fields)


def validate(kind: type[FieldsT], data: Any, *place: str | int) -> FieldsT:
    try:
        return kind.model_validate(data)
    except ValidationError as errors:
        error = errors.errors(include_url=False, include_input=False)[0]
        where = ".".join(str(each) for each in (*place, *error["loc"]) if "[" not in str(each)) or "body"
        raise ApiError(f"{where}: {error['msg'].removeprefix('Value error, ')}") from None


def make_tool(name: str, description: str, parameters: Json, strict: bool) -> Tool:
    """A tool that declares no parameters takes none."""
    schema = parameters or {"properties": {}, "additionalProperties": False}
    if strict and schema.get("type", "object") != "object":
        raise ApiError(f"the parameters of {name} must have the type object")
    return Tool(name, description, schema if "type" in schema else {"type": "object", **schema}, strict)
