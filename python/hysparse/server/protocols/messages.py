"""Replies of Anthropic's /v1/messages."""

import hashlib
from collections.abc import Iterator
from typing import Any

from hysparse.server.conversation import ToolCall
from hysparse.server.errors import ApiError
from hysparse.server.events import CallDraft, Event, Finished, Progress, Reasoning, Text
from hysparse.server.json_text import Json
from hysparse.server.protocols.writer import OpenCall, Writer, new_id

_STOP_REASONS = {
    "stop": "end_turn",
    "stop_string": "stop_sequence",
    "tool_calls": "tool_use",
    "length": "max_tokens",
    "context": "model_context_window_exceeded",
}
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


def error_body(error: ApiError) -> Json:
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": str(error)}}


class MessagesWriter(Writer):
    def __init__(self, model: str, prompt_tokens: int) -> None:
        self._prompt_tokens = prompt_tokens
        self._started = False
        self._blocks: list[Json] = []
        self._open_kind = ""
        self._call = OpenCall()
        self._message: Json = {
            "id": new_id("msg_"),
            "type": "message",
            "role": "assistant",
            "model": model,
            "content": self._blocks,
            "stop_reason": None,
            "stop_sequence": None,
        }

    def write(self, choice: int, event: Event) -> Iterator[Json]:
        match event:
            case Progress():
                yield from self._start(event)
            case Text(text):
                yield from self._append("text", text)
            case Reasoning(text):
                yield from self._append("thinking", text)
            case CallDraft() | ToolCall():
                begins, text = self._call.add(event)
                if begins:
                    yield from self._open_block(type="tool_use", id=new_id("toolu_"), name=event.name, input={})
                if text:
                    yield self._delta(type="input_json_delta", partial_json=text)
                if isinstance(event, ToolCall):
                    self._blocks[-1]["input"] = event.arguments
                    yield from self._close_block()
            case Finished():
                yield from self._close_block()
                stop = {"stop_reason": _STOP_REASONS[event.reason], "stop_sequence": event.stop_string}
                totals = {"usage": self._usage(event.usage), "timings": event.usage.timings()}
                self._message.update(stop, **totals)
                yield {"type": "message_delta", "delta": stop, **totals}
                yield {"type": "message_stop"}

    def heartbeat(self) -> Iterator[Json]:
        yield from self._start(Progress(self._prompt_tokens))  # still queued: message_delta will have the true split
        yield {"type": "ping"}

    def fail(self, error: ApiError) -> Iterator[Json]:
        yield error_body(error)

    def reply(self) -> Json:
        return self._message

    def _start(self, start: Progress) -> Iterator[Json]:
        if not self._started:
            self._started = True
            yield {
                "type": "message_start",
                "message": {**self._message, "usage": self._usage(start) | {"output_tokens": 0}},
            }

    def _usage(self, usage: Progress) -> Json:
        return {
            "input_tokens": self._prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "spliced_tokens": usage.spliced_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens,
        }

    def _append(self, kind: str, text: str) -> Iterator[Json]:
        self._call.abandon()
        if self._open_kind != kind:
            yield from self._open_block(type=kind, **{kind: ""}, **({"signature": ""} if kind == "thinking" else {}))
        self._blocks[-1][kind] += text
        yield self._delta(type=f"{kind}_delta", **{kind: text})

    def _open_block(self, **block: Any) -> Iterator[Json]:
        yield from self._close_block()
        self._blocks.append(block)
        self._open_kind = block["type"]
        yield {"type": "content_block_start", "index": len(self._blocks) - 1, "content_block": block}

    def _close_block(self) -> Iterator[Json]:
        if self._open_kind == "thinking":
            # Clients drop a block with no signature. This one is never checked, so histories may be edited.
            block = self._blocks[-1]
            block["signature"] = hashlib.sha256(block["thinking"].encode()).hexdigest()
            yield self._delta(type="signature_delta", signature=block["signature"])
        if self._open_kind:
            yield {"type": "content_block_stop", "index": len(self._blocks) - 1}
        self._open_kind = ""

    def _delta(self, **delta: Any) -> Json:
        return {"type": "content_block_delta", "index": len(self._blocks) - 1, "delta": delta}
