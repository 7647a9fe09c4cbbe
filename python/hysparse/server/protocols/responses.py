"""Replies of OpenAI's /v1/responses."""

import itertools
import time
from collections.abc import Iterator
from typing import Any

from hysparse.server.conversation import ToolCall
from hysparse.server.errors import ApiError
from hysparse.server.events import CallDraft, Event, Finished, Logprobs, Progress, Reasoning, Text
from hysparse.server.json_text import Json
from hysparse.server.protocols.openai import logprob_entry
from hysparse.server.protocols.responses_request import ResponsesRequest
from hysparse.server.protocols.writer import OpenCall, Writer, new_id

_ECHOED = {
    *("model", "instructions", "tools", "tool_choice", "parallel_tool_calls"),
    *("temperature", "top_p", "max_output_tokens", "metadata"),
}


def _typed_fields(kind: str, arguments: Json) -> Json | None:
    """Of a call to a tool whose items have a type of their own."""
    fields: dict[str, Json] = {
        "shell": {"action": {"timeout_ms": None, "max_output_length": None, **arguments}},
        "local_shell": {"action": {"type": "exec", "env": {}, **arguments}},
        "apply_patch": {"operation": {"diff": "", **arguments}},
        "tool_search": {"execution": "client", "arguments": arguments},
    }
    return fields.get(kind)


class ResponsesWriter(Writer):
    def __init__(self, request: ResponsesRequest) -> None:
        self._declared = request.history.declared
        self._sequence = itertools.count()
        self._output: list[Json] = []
        self._part: Json | None = None  # of the last item, while that is open
        self._open_call = OpenCall()
        self._logprobs: list[Json] = []  # of the text still to come
        self._response = {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": self._output,
            "usage": None,
            "store": False,
            **request.model_dump(include=_ECHOED),
        }

    def open(self) -> Iterator[Json]:
        yield self._event("created", response=self._response)
        yield from self.heartbeat()

    def heartbeat(self) -> Iterator[Json]:
        yield self._event("in_progress", response={**self._response, "output": []})

    def write(self, choice: int, event: Event) -> Iterator[Json]:
        match event:
            case Progress():
                return
            case Logprobs(tokens):
                self._logprobs += map(logprob_entry, tokens)
                return
            case Text(text):
                yield from self._append("output_text", text)
            case Reasoning(text):
                yield from self._append("reasoning_text", text)
            case CallDraft() | ToolCall():
                yield from self._call(event)
            case Finished():
                yield from self._finish(event)
        self._logprobs = []

    def fail(self, error: ApiError) -> Iterator[Json]:
        self._response.update(status="failed", error={"code": "server_error", "message": str(error)})
        yield self._event("failed", response=self._response)

    def reply(self) -> Json:
        return self._response

    def _append(self, kind: str, text: str) -> Iterator[Json]:
        self._open_call.abandon()
        if not self._part or self._part["type"] != kind:
            yield from self._open_part(kind)
        assert self._part
        self._part["text"] += text
        logprobs = {}
        if "logprobs" in self._part:
            self._part["logprobs"] += self._logprobs
            logprobs = {"logprobs": self._logprobs}
        yield self._item_event(f"{kind}.delta", content_index=0, delta=text, **logprobs)

    def _open_part(self, kind: str) -> Iterator[Json]:
        if kind == "output_text":
            yield from self._open_item(type="message", id=new_id("msg_"), role="assistant", content=[])
            self._part = {"type": kind, "text": "", "annotations": [], "logprobs": []}
        else:
            yield from self._open_item(type="reasoning", id=new_id("rs_"), summary=[], content=[])
            self._part = {"type": kind, "text": ""}
        self._output[-1]["content"].append(self._part)
        yield self._item_event("content_part.added", content_index=0, part=self._part)

    def _close_part(self, status: str = "completed") -> Iterator[Json]:
        if not self._part and self._output and self._output[-1]["status"] == "in_progress":
            yield self._close_item("incomplete")  # a call that broke off
        part, self._part = self._part, None
        if part:
            fields = {key: part[key] for key in ("text", "logprobs") if key in part}
            yield self._item_event(f"{part['type']}.done", content_index=0, **fields)
            yield self._item_event("content_part.done", content_index=0, part=part)
            yield self._close_item(status)

    def _call(self, call: CallDraft | ToolCall) -> Iterator[Json]:
        declared = self._declared.get(call.name)
        names = {"name": declared.name if declared else call.name, "call_id": new_id("call_")}
        if declared and declared.namespace:
            names["namespace"] = declared.namespace
        if declared is None or declared.kind == "function":
            begins, text = self._open_call.add(call)
            yield from self._text_call("function_call", "fc_", "arguments", names if begins else None, text)
        elif isinstance(call, CallDraft):  # the others come whole, since a client could not tell if one broke off
            return
        elif fields := _typed_fields(declared.kind, call.arguments):
            kind = f"{declared.kind}_call"
            yield from self._open_item(type=kind, id=new_id("tc_"), call_id=names["call_id"], **fields)
        else:
            yield from self._text_call("custom_tool_call", "ctc_", "input", names, str(call.arguments.get("input", "")))
        if isinstance(call, ToolCall):
            item = self._output[-1]
            if field := {"function_call": "arguments", "custom_tool_call": "input"}.get(item["type"]):
                yield self._item_event(f"{item['type']}_{field}.done", name=item["name"], **{field: item[field]})
            self._open_call.abandon()
            yield self._close_item("completed")

    def _text_call(self, kind: str, prefix: str, field: str, names: Json | None, text: str) -> Iterator[Json]:
        """With `names`, it begins an item."""
        if names:
            yield from self._open_item(type=kind, id=new_id(prefix), **names, **{field: ""})
        if text:
            self._output[-1][field] += text
            yield self._item_event(f"{kind}_{field}.delta", delta=text)

    def _finish(self, end: Finished) -> Iterator[Json]:
        cut = end.reason in ("length", "context")
        status = "incomplete" if cut else "completed"
        if not self._output:
            yield from self._open_part("output_text")
        yield from self._close_part(status)
        self._response.update(
            status=status,
            timings=end.usage.timings(),
            incomplete_details={"reason": "max_output_tokens"} if cut else None,
            usage={
                "input_tokens": end.usage.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": end.usage.cached_tokens,
                    "spliced_tokens": end.usage.spliced_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": end.usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": end.reasoning_tokens},
                "total_tokens": end.usage.prompt_tokens + end.usage.completion_tokens,
            },
        )
        yield self._event(status, response=self._response)

    def _open_item(self, **item: Any) -> Iterator[Json]:
        yield from self._close_part()
        self._output.append({**item, "status": "in_progress"})
        yield self._event("output_item.added", output_index=len(self._output) - 1, item=self._output[-1])

    def _close_item(self, status: str) -> Json:
        self._output[-1]["status"] = status
        return self._event("output_item.done", output_index=len(self._output) - 1, item=self._output[-1])

    def _item_event(self, kind: str, **fields: Any) -> Json:
        return self._event(kind, item_id=self._output[-1]["id"], output_index=len(self._output) - 1, **fields)

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._sequence), **fields}
