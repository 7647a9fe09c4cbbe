"""Replies of OpenAI's /v1/chat/completions."""

from collections.abc import Iterator
from typing import Any

from hysparse.server.conversation import ToolCall
from hysparse.server.events import CallDraft, Event, Finished, Logprobs, Progress, Reasoning, Text
from hysparse.server.json_text import Json
from hysparse.server.protocols.chat_request import ChatRequest
from hysparse.server.protocols.openai import ChoicesWriter, logprob_entry
from hysparse.server.protocols.writer import OpenCall, new_id


class ChatWriter(ChoicesWriter):
    id_prefix = "chatcmpl-"
    reply_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, request: ChatRequest) -> None:
        choices: list[Json] = [
            {
                "index": index,
                "message": {"role": "assistant", "content": ""},
                "logprobs": {"content": []} if request.logprobs else None,
            }
            for index in range(request.n)
        ]
        super().__init__(request, choices)
        self._calls = [OpenCall() for _ in choices]
        self._older_form = request.in_older_form
        self._custom = {tool.custom.name for tool in request.tools if tool.custom}
        if self._older_form:
            self.finish_reasons = self.finish_reasons | {"tool_calls": "function_call"}

    def open(self) -> Iterator[Json]:
        for index in range(len(self._choices)):
            yield self._chunk(index, delta={"role": "assistant", "content": ""})

    def write(self, choice: int, event: Event) -> Iterator[Json]:
        message = self._choices[choice]["message"]
        match event:
            case Progress():
                yield from self._progress(choice, event)
            case Text(text):
                self._calls[choice].abandon()
                message["content"] += text
                yield self._chunk(choice, delta={"content": text})
            case Reasoning(text):
                message["reasoning_content"] = message.get("reasoning_content", "") + text
                yield self._chunk(choice, delta={"reasoning_content": text})
            case CallDraft() | ToolCall():
                if delta := self._add_call(message, self._calls[choice], event):
                    yield self._chunk(choice, delta=delta)
            case Logprobs(tokens):
                entries = [logprob_entry(token) for token in tokens]
                self._choices[choice]["logprobs"]["content"] += entries
                yield self._chunk(choice, logprobs={"content": entries})
            case Finished():
                if message.keys() & {"tool_calls", "function_call"}:
                    message["content"] = message["content"] or None
                yield self._finish(choice, event)

    def _add_call(self, message: Json, open_call: OpenCall, call: CallDraft | ToolCall) -> Json | None:
        """Returns the delta. Free text comes whole, since a client could not tell if it broke off."""
        if call.name in self._custom:
            if isinstance(call, CallDraft):
                return None
            open_call.abandon()
            return self._open(message, "custom", {"name": call.name, "input": str(call.arguments.get("input", ""))})
        begins, text = open_call.add(call)
        if begins:
            return self._open(message, "function", {"name": call.name, "arguments": text})
        if not text:
            return None
        if self._older_form:
            message["function_call"]["arguments"] += text
            return {"function_call": {"arguments": text}}
        message["tool_calls"][-1]["function"]["arguments"] += text
        return {"tool_calls": [{"index": len(message["tool_calls"]) - 1, "function": {"arguments": text}}]}

    def _open(self, message: Json, kind: str, fields: Json) -> Json:
        if self._older_form:
            message["function_call"] = fields
            return {"function_call": fields}
        calls = message.setdefault("tool_calls", [])
        calls.append({"id": new_id("call_"), "type": kind, kind: fields})
        return {"tool_calls": [{"index": len(calls) - 1, **calls[-1]}]}

    def _chunk(self, choice: int, **fields: Any) -> Json:
        return self._envelope([{"index": choice, "delta": {}, "logprobs": None, "finish_reason": None, **fields}])
