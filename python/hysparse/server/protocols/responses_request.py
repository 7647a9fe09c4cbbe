"""Requests to OpenAI's /v1/responses."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from pydantic import Field

from hysparse.server.conversation import Conversation, Message, Settings, Tool, ToolCall, ToolChoice
from hysparse.server.errors import ApiError
from hysparse.server.json_text import Json
from hysparse.server.protocols.fields import (
    Arguments,
    Content,
    Fields,
    GenerationFields,
    TokenCount,
    ToolName,
    TopLogprobs,
    make_tool,
    validate,
)
from hysparse.server.protocols.openai import FormatFields
from hysparse.text.template import thinking_variables

# A custom tool takes free text. The model sees a function with that text as its one parameter.
_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


@dataclass(frozen=True)
class Declared:
    """A tool as the model sees it, and as the client named it."""

    tool: Tool
    name: str
    namespace: str
    custom: bool


class _Named(Fields):
    type: str = "function"
    name: ToolName
    namespace: str = ""

    @property
    def full_name(self) -> str:
        return f"{self.namespace}__{self.name}" if self.namespace else self.name


class _Tool(_Named):
    description: str = ""
    parameters: Json = {}
    strict: bool = False
    tools: list[Json] = []


class _ToolSubset(Fields):
    type: Literal["allowed_tools"]
    mode: ToolChoice
    tools: list[_Named]


class _Message(Fields):
    role: Literal["system", "developer", "user", "assistant"]
    content: Content = ""


class _Reasoning(Fields):
    content: Content = ""
    summary: Content = ""


class _Call(_Named):
    call_id: str = ""
    arguments: Arguments = {}
    input: str | None = None


class _Output(Fields):
    call_id: str = ""
    output: Content = ""


class _Text(Fields):
    format: FormatFields = FormatFields()


class _Effort(Fields):
    effort: str | None = None


def _declarations(tools: list[Json], namespace: str = "") -> Iterator[Declared]:
    """Hosted tools, such as web search, are left out."""
    for index, data in enumerate(tools):
        kind = data.get("type", "function")
        if kind not in ("function", "custom", "namespace"):
            continue
        fields = validate(_Tool, {**data, "namespace": namespace}, "tools", index)
        if kind == "namespace":
            yield from _declarations(fields.tools, fields.full_name)
            continue
        parameters = _FREE_TEXT if kind == "custom" else fields.parameters
        tool = make_tool(fields.full_name, fields.description, parameters, fields.strict)
        yield Declared(tool, fields.name, namespace, custom=kind == "custom")


def _assistant_turn(messages: list[Message]) -> Message:
    """One reply of the model comes back as several items."""
    if not messages or messages[-1].role != "assistant":
        messages.append(Message("assistant"))
    return messages[-1]


def _add_item(messages: list[Message], item: Json, index: int) -> None:
    match item.get("type") or ("message" if "role" in item else "item_reference"):
        case "message":
            message = validate(_Message, item, "input", index)
            if message.role == "assistant":
                turn = _assistant_turn(messages)
                turn.content = "\n".join(filter(None, (turn.content, message.content)))
            else:
                messages.append(Message("user" if message.role == "user" else "system", message.content))
        case "reasoning":
            reasoning = validate(_Reasoning, item, "input", index)
            if text := reasoning.content or reasoning.summary:
                _assistant_turn(messages).reasoning += text
        case "function_call" | "custom_tool_call":
            call = validate(_Call, item, "input", index)
            arguments = call.arguments if call.input is None else {"input": call.input}
            _assistant_turn(messages).calls.append(ToolCall(call.full_name, arguments, call.call_id))
        case "function_call_output" | "custom_tool_call_output":
            output = validate(_Output, item, "input", index)
            messages.append(Message("tool", output.output, call_id=output.call_id))
        case "item_reference" | "compaction":
            raise ApiError(f"input.{index}: nothing is stored, so send the items themselves")
        case _:
            pass  # the work of a hosted tool


class ResponsesRequest(GenerationFields):
    input: str | list[Json]
    instructions: str | None = None
    tools: list[Json] = []
    tool_choice: ToolChoice | _ToolSubset | _Named = "auto"
    parallel_tool_calls: bool = True
    text: _Text = _Text()
    reasoning: _Effort = _Effort()
    max_output_tokens: TokenCount | None = None
    top_logprobs: TopLogprobs = 0
    include: list[str] = []
    metadata: Json = {}
    previous_response_id: str = ""
    stored_conversation: str | Json = Field("", alias="conversation")
    background: bool = False

    @cached_property
    def declared(self) -> dict[str, Declared]:
        return {declared.tool.name: declared for declared in _declarations(self.tools)}

    def conversation(self) -> Conversation:
        if self.previous_response_id or self.stored_conversation or self.background:
            raise ApiError("nothing is stored, so previous_response_id, conversation and background are not supported")
        messages = [Message("system", self.instructions)] if self.instructions else []
        items = [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        for index, item in enumerate(items):
            _add_item(messages, item, index)
        effort = self.reasoning.effort
        conversation = Conversation(
            messages,
            [declared.tool for declared in self.declared.values()],
            parallel_calls=self.parallel_tool_calls,
            schema=self.text.format.reply_schema(),
            template_variables=thinking_variables(None if effort is None else effort != "none"),
        )
        match self.tool_choice:
            case _Named() as tool:
                conversation.force_tool(tool.full_name)
            case _ToolSubset(mode=mode, tools=tools):
                conversation.tool_choice, conversation.allowed_tools = mode, [tool.full_name for tool in tools]
            case str(choice):
                conversation.tool_choice = choice
        return conversation

    def generation(self) -> Settings:
        wants_logprobs = self.top_logprobs or "message.output_text.logprobs" in self.include
        return self.settings(
            max_tokens=self.max_output_tokens, top_logprobs=self.top_logprobs if wants_logprobs else None
        )
