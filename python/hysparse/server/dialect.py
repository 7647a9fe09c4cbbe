"""What a model's chat template accepts, found by trying it, and a prompt that holds all of any conversation."""

import functools
import hashlib
import itertools
import re
from array import array
from collections.abc import Sequence
from dataclasses import replace

from hysparse.error import Error
from hysparse.server.conversation import Conversation, Message, Tool, ToolCall
from hysparse.server.errors import ApiError, PromptTooLongError
from hysparse.server.fitting import Takes, fit
from hysparse.server.json_text import Json
from hysparse.server.syntax.detection import call_syntax, reasoning_syntax
from hysparse.server.syntax.json_calls import Hermes
from hysparse.text import harmony
from hysparse.text.tokenizer import Tokenizer

_EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")
_PROBE = Tool("probe", "the tool", {"type": "object", "properties": {"key": {"type": "string", "description": "a"}}})
_NO_INVITATION = {"add_generation_prompt": False}
_LABEL = re.compile(r"part(\d+)of")


class Dialect:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.speaks_harmony = harmony.speaks_harmony(tokenizer)
        user, reply, system = Message("user", "ask"), Message("assistant", "the reply"), Message("system", "rule")
        call = ToolCall(_PROBE.name, {"key": "value"}, "id")
        calling, result = Message("assistant", calls=[call]), Message("tool", "the result", call_id=call.id)

        with_call = self._try([user, calling, result], [_PROBE])
        own_calls = call_syntax(with_call) if _PROBE.description in with_call and result.content in with_call else None
        self.has_tools = own_calls is not None
        self.calls = own_calls or Hermes()
        self.reasoning = reasoning_syntax(tokenizer.chat_template() or "")

        def takes(*messages: Message, tools: Sequence[Tool] = ()) -> bool:
            return self._writes(messages, tools if self.has_tools else (), {}, in_order=True)

        loop = functools.partial(takes, tools=[_PROBE])
        # Gemma 4's ends the first of two replies in a row, and opens no turn for the second.
        second = [calling, result] if self.has_tools else [replace(reply, content="add"), user]
        as_first = self._try([user, *second], ()).removeprefix(self._try([user], (), _NO_INVITATION))
        reopens = self._try([user, reply, *second], ()).endswith(as_first)
        self._turn_end = self._try([user, reply], (), _NO_INVITATION).partition(reply.content)[2].strip()
        opening = [system] if self._writes([system, user], (), {}) else []
        self._takes = Takes(
            tools=self.has_tools,
            calls=self.has_tools,
            parallel_calls=loop(user, replace(calling, calls=[call, call]), result, result),
            text_with_calls=self._writes(
                [user, replace(calling, content=reply.content), result, reply, user], [_PROBE], {}
            ),
            text_before_calls=reopens and loop(user, reply, calling, result, reply, user),
            orphan_results=loop(user, reply, result, reply, user),
            system=self._writes([system, user, reply, user], (), {}),
            late_system=takes(*opening, user, reply, system, user),
            repeated_roles=reopens
            and takes(user, user, reply, reply, user)
            and (not self.has_tools or loop(user, calling, result, user)),
            assistant_first=takes(*opening, reply, user) and (not self.has_tools or loop(*opening, calling, result)),
            empty_replies=takes(user, Message("assistant"), user),
        )
        # Some write the system prompt only beside a user's last message.
        self._system_in_loops = not self.has_tools or self._writes([system, user, calling, result], [_PROBE], {})

    def encode(self, conversation: Conversation, limit: int | None = None) -> "array[int]":
        """A prompt that is far longer than `limit` is refused before all of it is read."""
        quote = self._tokenizer.quote
        # A template may leave out old reasoning in the assistant's text, but none of this.
        sure = [message.content for message in conversation.messages if message.role != "assistant"]
        self._refuse_if_far_too_long([*sure, *(tool.description for tool in conversation.tools)], limit)
        variables = quote(self._effort_variables(conversation.effort) | conversation.template_variables)
        tools = [Tool(*quote([tool.name, tool.description, tool.parameters])) for tool in conversation.tools]
        text = self._render_whole([self._quoted(message) for message in conversation.messages], tools, variables)
        self._refuse_if_far_too_long([text, conversation.reply_start], limit)
        if self._turn_end and text.rstrip().endswith(self._turn_end):
            text += self._invitation(variables)
        if (syntax := self.reasoning) and text.rstrip().endswith(syntax.opener + syntax.label):
            begun = conversation.reply_start and syntax.closer not in conversation.reply_start
            if begun or variables.get("enable_thinking") is False:
                text += syntax.ending
        if self.speaks_harmony and conversation.reply_start:
            text += harmony.FINAL
        elif self.speaks_harmony and variables.get("enable_thinking") is False:
            text += harmony.NO_REASONING
        return self._tokenizer.encode_rendered(text) + self._tokenizer.encode(conversation.reply_start, bos=False)

    def _invitation(self, variables: Json) -> str:
        """What opens the model's turn. Gemma 4's template forgets it after results, if text stood beside the calls."""
        asked = [Message("user", "ask")]
        invited, plain = (self._try(asked, (), variables | more) for more in ({}, _NO_INVITATION))
        return invited[len(plain) :] if invited.startswith(plain) else ""

    def _render_whole(self, messages: list[Message], tools: list[Tool], variables: Json) -> str:
        """No probes foresee every history, so the result is checked, and made plainer if the template lost a part."""
        takes, listed = self._takes, tools if self.has_tools else []
        if not self._system_in_loops and (tools or any(message.calls for message in messages)):
            takes = replace(takes, system=False, late_system=False)
        plainer = replace(takes, late_system=False, repeated_roles=False, assistant_first=False, empty_replies=False)
        for each in (takes, plainer, replace(plainer, system=False), Takes(tools=takes.tools)):
            fitted = fit(messages, tools, each)
            if self._writes(fitted, listed, variables):
                return self._render(fitted, listed, variables)
        self._render(fit(messages, tools, takes), listed, variables)  # if it refuses, in its own words
        raise ApiError("the model's chat template leaves a part of this conversation out")

    def _writes(
        self, messages: Sequence[Message], tools: Sequence[Tool], variables: Json, in_order: bool = False
    ) -> bool:
        """Whether the template writes every text, call and tool, each of which stands here as a short label."""
        numbers = itertools.count()

        def label() -> str:
            return f"part{next(numbers)}of"

        labelled = [
            replace(
                message,
                content=message.content.strip() and label(),
                reasoning=message.reasoning and "thought",
                calls=[replace(call, arguments={"key": label()}) for call in message.calls],
            )
            for message in messages
        ]
        spoken = next(numbers)
        listed = [replace(_PROBE, name=tool.name, description=label()) for tool in tools]
        text = self._try(labelled, listed, variables)
        found = [int(number) for number in _LABEL.findall(text)]
        if in_order and (said := [number for number in found if number < spoken]) != sorted(said):
            return False
        return bool(text) and len(set(found)) == spoken + len(listed)

    def _effort_variables(self, effort: str | None) -> Json:
        """A template that knows only some efforts gets the nearest."""
        if effort is None:
            return {}
        if self.speaks_harmony and effort == "none":
            return {"enable_thinking": False, "reasoning_effort": "low"}
        rank = _EFFORTS.index(effort) if effort in _EFFORTS else None
        choices = (
            [effort] if rank is None else sorted(_EFFORTS, key=lambda each: abs(_EFFORTS.index(each) - rank - 0.1))
        )
        known = ("low", "medium", "high") if self.speaks_harmony else choices  # its template takes any word
        thinking: Json = {"enable_thinking": effort != "none"}
        options = (thinking | {"reasoning_effort": each} for each in choices if each in known)
        return next((each for each in options if self._try([Message("user", "ask")], (), each)), thinking)

    def _quoted(self, message: Message) -> Message:
        quote, own = self._tokenizer.quote, message.role == "assistant"
        calls = [ToolCall(quote(call.name), quote(call.arguments), call.id) for call in message.calls]
        content, reasoning = (quote(text, by_model=own) for text in (message.content, message.reasoning))
        return replace(message, content=content, reasoning=reasoning, calls=calls)

    def _refuse_if_far_too_long(self, texts: list[str], limit: int | None) -> None:
        if limit and (estimate := self._tokenizer.far_more_than(limit, texts)):
            raise PromptTooLongError(estimate, limit)

    def _render(self, messages: Sequence[Message], tools: Sequence[Tool], variables: Json) -> str:
        listed = [{"type": "function", "function": tool.definition()} for tool in tools]
        entries = _template_messages(messages, "thinking" if self.speaks_harmony else "reasoning_content")
        return self._tokenizer.render(entries, variables | {"tools": listed or None})

    def _try(self, messages: Sequence[Message], tools: Sequence[Tool], variables: Json | None = None) -> str:
        try:
            return self._render(messages, tools, variables or {})
        except Error:
            return ""


def _short_id(call_id: str) -> str:
    """Mistral's templates insist on nine letters or digits."""
    return hashlib.sha256(call_id.encode()).hexdigest()[:9]


def _template_messages(messages: Sequence[Message], reasoning_key: str) -> list[Json]:
    names = {call.id: call.name for message in messages for call in message.calls}
    entries = []
    for message in messages:
        entry: Json = {"role": message.role, "content": message.content}
        if message.reasoning:
            entry[reasoning_key] = message.reasoning
        if message.calls:
            entry["tool_calls"] = [
                {"id": _short_id(c.id), "type": "function", "function": {"name": c.name, "arguments": c.arguments}}
                for c in message.calls
            ]
        if message.role == "tool":
            entry |= {"tool_call_id": _short_id(message.call_id), "name": names.get(message.call_id, "unknown")}
        entries.append(entry)
    return entries
