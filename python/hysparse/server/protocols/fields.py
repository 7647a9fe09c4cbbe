"""The parts of a request that the protocols have in common."""

import dataclasses
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, ValidationError, model_validator

from hysparse._native import MAX_TOP_LOGPROBS
from hysparse.options import Sampling
from hysparse.server import json_text
from hysparse.server.conversation import Settings, Tool
from hysparse.server.errors import ApiError
from hysparse.server.json_text import Json

MAX_CHOICES = 128

TokenId = Annotated[int, Field(ge=0, lt=2**31)]
TokenCount = Annotated[int, Field(ge=1, lt=2**63)]
Choices = Annotated[int, Field(ge=1, le=MAX_CHOICES)]
TopLogprobs = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
ToolName = Annotated[str, Field(pattern=r"^[\w.:/-]+$", max_length=256)]


def _part_text(part: Any) -> str:
    text = part.get("text", part.get("refusal")) if isinstance(part, dict) else part
    if not isinstance(text, str):
        raise ValueError("only text is supported")
    return text


def _joined_parts(content: Any) -> Any:
    return "\n".join(map(_part_text, content)) if isinstance(content, list) else content


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _arguments_object(arguments: Any) -> Any:
    return json_text.loads(arguments.strip() or "{}") if isinstance(arguments, str) else arguments


Content = Annotated[str, BeforeValidator(_joined_parts)]
Arguments = Annotated[Json, BeforeValidator(_arguments_object)]
StopStrings = Annotated[list[Annotated[str, Field(max_length=1024)]], Field(max_length=64), BeforeValidator(_listed)]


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
        error = errors.errors()[0]
        where = ".".join(map(str, (*place, *error["loc"]))) or "body"
        raise ApiError(f"{where}: {error['msg'].removeprefix('Value error, ')}") from None


class GenerationFields(Fields):
    """Every endpoint takes all of these, whether or not its protocol defines them."""

    model: str = ""
    stream: bool = False
    ignore_eos: bool = False
    cache_salt: str = ""
    full_compute: bool = False
    temperature: float | None = Field(None, ge=0, le=100)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: Annotated[int, Field(ge=-1), AfterValidator(lambda k: min(max(k, 0), 2**31 - 1))] | None = None
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    logit_bias: dict[TokenId, Annotated[float, Field(ge=-100, le=100)]] | None = None
    seed: int | None = None

    def settings(self, **rest: Any) -> Settings:
        sampling = Sampling(**{each.name: getattr(self, each.name) for each in dataclasses.fields(Sampling)})
        return Settings(
            sampling, ignore_eos=self.ignore_eos, cache_salt=self.cache_salt, full_compute=self.full_compute, **rest
        )


def make_tool(name: str, description: str, parameters: Json, strict: bool) -> Tool:
    """A tool that declares no parameters takes none."""
    schema = parameters or {"properties": {}, "additionalProperties": False}
    if schema.get("type", "object") != "object":
        raise ApiError(f"the parameters of {name} must have the type object")
    return Tool(name, description, schema if "type" in schema else {"type": "object", **schema}, strict)
