"""What OpenAI's endpoints share."""

import time
from abc import abstractmethod
from collections.abc import Iterator
from typing import Any, Literal

from pydantic import Field

from hysparse.server.errors import ApiError
from hysparse.server.events import Finished, Logprob, Progress
from hysparse.server.json_text import Json
from hysparse.server.protocols.fields import Choices, Fields, StopStrings
from hysparse.server.protocols.generation import GenerationFields
from hysparse.server.protocols.writer import Writer, new_id, progress_fields

_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}


def error_body(error: ApiError) -> Json:
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
    return {"error": {"message": str(error), "type": kind, "param": None, "code": error.code}}


def token_text(token: bytes) -> str:
    """Tokens that are not whole characters must stay distinct."""
    try:
        return token.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token)


def logprob_entry(token: Logprob) -> Json:
    def entry(scored: Logprob) -> Json:
        return {"token": token_text(scored.token), "logprob": scored.logprob, "bytes": list(scored.token)}

    return {**entry(token), "top_logprobs": [entry(other) for other in token.top]}


class SchemaFields(Fields):
    definition: Json | None = Field(default=None, alias="schema")


class FormatFields(SchemaFields):
    """Chat completions wrap the schema in `json_schema`; responses do not."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: SchemaFields | None = None

    def reply_schema(self) -> Json | None:
        definition = (self.json_schema or self).definition
        if self.type != "json_schema":
            return definition or {"type": "object"} if self.type == "json_object" else None
        if definition is None:
            raise ApiError("the format json_schema needs a schema")
        return definition


class StreamOptions(Fields):
    include_usage: bool = False


class ChoicesFields(GenerationFields):
    n: Choices = 1
    stop: StopStrings = []
    stream_options: StreamOptions = StreamOptions()
    return_progress: bool = False
    response_format: FormatFields = FormatFields()


class ChoicesWriter(Writer):
    """A reply with a list of choices, `n` for each prompt."""

    trailer = "data: [DONE]\n\n"
    id_prefix: str
    reply_object: str
    chunk_object: str
    finish_reasons = {
        "stop": "stop",
        "stop_string": "stop",
        "tool_calls": "tool_calls",
        "length": "length",
        "context": "length",
    }

    def __init__(self, request: ChoicesFields, choices: list[Json]) -> None:
        self._request = request
        self._choices = choices
        self._ends: dict[int, Finished] = {}
        self._head = {"id": new_id(self.id_prefix), "created": int(time.time()), "model": request.model}

    @abstractmethod
    def _chunk(self, choice: int, **fields: Any) -> Json:
        """With no fields, a chunk that adds nothing."""

    def heartbeat(self) -> Iterator[Json]:
        yield self._chunk(next((index for index in range(len(self._choices)) if index not in self._ends), 0))

    def close(self) -> Iterator[Json]:
        if self._request.stream_options.include_usage:
            yield {**self._envelope([]), **self._totals()}

    def fail(self, error: ApiError) -> Iterator[Json]:
        yield error_body(error)

    def reply(self) -> Json:
        return {**self._envelope(self._choices), "object": self.reply_object, **self._totals()}

    def _finish(self, choice: int, end: Finished) -> Json:
        self._ends[choice] = end
        self._choices[choice]["finish_reason"] = self.finish_reasons[end.reason]
        return self._chunk(choice, finish_reason=self.finish_reasons[end.reason]) | {"timings": end.usage.timings()}

    def _progress(self, choice: int, progress: Progress) -> Iterator[Json]:
        if self._request.return_progress:
            yield self._chunk(choice) | {"prompt_progress": progress_fields(progress), "timings": progress.timings()}

    def _totals(self) -> Json:
        return {"usage": self._usage(), "timings": self._ends[0].usage.timings()}

    def _envelope(self, choices: list[Json]) -> Json:
        return {**self._head, "object": self.chunk_object, "choices": choices}

    def _usage(self) -> Json:
        firsts = [end.usage for index, end in self._ends.items() if index % self._request.n == 0]
        prompt = sum(end.prompt_tokens for end in firsts)
        completion = sum(end.usage.completion_tokens for end in self._ends.values())
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {
                "cached_tokens": sum(end.cached_tokens for end in firsts),
                "spliced_tokens": sum(end.spliced_tokens for end in firsts),
            },
            "completion_tokens_details": {"reasoning_tokens": sum(end.reasoning_tokens for end in self._ends.values())},
        }
