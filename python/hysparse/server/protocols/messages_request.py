"""Requests to Anthropic's /v1/messages and /v1/messages/count_tokens."""

import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from hysparse.server.conversation import Conversation, Message, Settings, Tool, ToolCall
from hysparse.server.json_text import Json
from hysparse.server.protocols.client_tools import anthropic_tool
from hysparse.server.protocols.content import Arguments, Content, Parts
from hysparse.server.protocols.fields import (
    Fields,
    Items,
    Many,
    StopStrings,
    TokenCount,
    ToolName,
    Tools,
    make_tool,
    validate,
)
from hysparse.server.protocols.generation import GenerationFields

# Claude Code opens its system prompt with such a line. It is meant for a proxy, and differs between requests.
_BILLING_LINE = re.compile(r"^x-anthropic-billing-header:.*\n?", re.MULTILINE)


class _Use(Fields):
    id: str = ""
    name: str = ""
    input: Arguments = {}


class _Result(Fields):
    tool_use_id: str = ""
    content: Content = Parts()
    is_error: bool = False

    def message(self) -> Message:
        text = f"Error: {self.content.text}" if self.is_error else self.content.text
        return Message("tool", text, call_id=self.tool_use_id)


def _as_blocks(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class _Message(Fields):
    role: Literal["system", "user", "assistant"]
    content: Annotated[Many[Json], BeforeValidator(_as_blocks)] = []

    def messages(self, index: int) -> list[Message]:
        """Tool results are messages of their own, before the text. The work of hosted tools is left out."""
        results, calls, rest = [], [], []
        for number, block in enumerate(self.content):
            kind, place = str(block.get("type")), ("messages", index, "content", number)
            if kind == "tool_result":
                results.append(validate(_Result, block, *place).message())
            elif kind == "tool_use":
                use = validate(_Use, block, *place)
                calls.append(ToolCall(use.name, use.input, use.id))
            elif not kind.endswith(("_tool_use", "_tool_result")):
                rest.append(block)
        parts = validate(_Parts, {"content": rest}, "messages", index).content
        return results if results and not parts.text else [*results, parts.message(self.role, calls=calls)]


class _Parts(Fields):
    content: Content


class _Tool(Fields):
    type: str = "custom"
    name: ToolName = "toolset"
    description: str = ""
    input_schema: Json = {}
    strict: bool = False

    def tool(self) -> Tool | None:
        if self.type != "custom":
            return anthropic_tool(self.type, self.name)
        return make_tool(self.name, self.description, self.input_schema, self.strict)


class _ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class _Thinking(Fields):
    type: str


class _Format(Fields):
    definition: Json = Field(alias="schema")


class _OutputConfig(Fields):
    format: _Format | None = None
    effort: str | None = None


class MessagesRequest(GenerationFields):
    messages: Items[_Message] = Field(min_length=1)
    system: Content = Parts()
    tools: Tools[_Tool] = []
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: _Thinking | None = None
    output_config: _OutputConfig = _OutputConfig()
    output_format: _Format | None = None
    max_tokens: TokenCount = None
    stop_sequences: StopStrings = []

    def conversation(self) -> Conversation:
        system = _BILLING_LINE.sub("", self.system.text)
        messages = [Message("system", system)] if system else []
        messages += [message for index, turn in enumerate(self.messages) for message in turn.messages(index)]
        choice = self.tool_choice
        conversation = Conversation(
            messages,
            [tool for each in self.tools if (tool := each.tool())],
            parallel_calls=not choice.disable_parallel_tool_use,
            effort=self.output_config.effort,
            template_variables=self.template_variables(self.thinking.type != "disabled" if self.thinking else None),
        )
        if messages[-1].role == "assistant" and not messages[-1].calls:
            conversation.continue_last()
        if choice.type == "tool":
            conversation.force_tool(choice.name)
        else:
            conversation.tool_choice = "required" if choice.type == "any" else choice.type
        return conversation

    def generation(self) -> Settings:
        reply_format = self.output_config.format or self.output_format
        schema = reply_format.definition if reply_format else None
        return self.settings(schema, max_tokens=self.max_tokens, stop=self.stop_sequences)
