"""Requests to Anthropic's /v1/messages and /v1/messages/count_tokens."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from hysparse.server.conversation import Conversation, Message, Settings, ToolCall
from hysparse.server.json_text import Json
from hysparse.server.protocols.fields import (
    Content,
    Fields,
    GenerationFields,
    StopStrings,
    TokenCount,
    ToolName,
    make_tool,
)
from hysparse.text.template import thinking_variables

# Claude Code opens its system prompt with such a block. It is meant for a proxy, and differs between requests.
_BILLING_HEADER = "x-anthropic-billing-header:"


class _Block(Fields):
    type: Literal["text", "thinking", "tool_use", "tool_result"]
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Json = {}
    tool_use_id: str = ""
    content: Content = ""


def _as_blocks(content: Any) -> Any:
    """Leaves out encrypted thinking and the work of hosted tools."""
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return [block for block in content if not _is_opaque(block)] if isinstance(content, list) else content


def _is_opaque(block: Any) -> bool:
    kind = str(block.get("type")) if isinstance(block, dict) else ""
    return kind in ("redacted_thinking", "server_tool_use") or kind.endswith("_tool_result")


_Blocks = Annotated[list[_Block], BeforeValidator(_as_blocks)]


class _Message(Fields):
    role: Literal["system", "user", "assistant"]
    content: _Blocks = []

    def messages(self) -> list[Message]:
        """Tool results are messages of their own, before the text."""
        blocks = self.content
        results = [Message("tool", b.content, call_id=b.tool_use_id) for b in blocks if b.type == "tool_result"]
        text = "\n".join(block.text for block in blocks if block.type == "text")
        if results and not text:
            return results
        calls = [ToolCall(block.name, block.input, block.id) for block in blocks if block.type == "tool_use"]
        return [*results, Message(self.role, text, "".join(block.thinking for block in blocks), calls)]


class _Tool(Fields):
    type: str = "custom"  # any other is a tool that Anthropic defines, and is left out
    name: ToolName
    description: str = ""
    input_schema: Json = {}
    strict: bool = False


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


class MessagesRequest(GenerationFields):
    messages: list[_Message] = Field(min_length=1)
    system: _Blocks = []
    tools: list[_Tool] = []
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: _Thinking | None = None
    output_config: _OutputConfig = _OutputConfig()
    output_format: _Format | None = None
    max_tokens: TokenCount | None = None
    stop_sequences: StopStrings = []

    def conversation(self) -> Conversation:
        system = "\n".join(block.text for block in self.system if not block.text.startswith(_BILLING_HEADER))
        messages = [Message("system", system)] if system else []
        messages += [message for turn in self.messages for message in turn.messages()]
        continues = messages[-1].role == "assistant" and not messages[-1].calls
        reply_start = messages.pop().content if continues else ""
        choice, reply_format = self.tool_choice, self.output_config.format or self.output_format
        conversation = Conversation(
            messages,
            [make_tool(t.name, t.description, t.input_schema, t.strict) for t in self.tools if t.type == "custom"],
            parallel_calls=not choice.disable_parallel_tool_use,
            schema=reply_format.definition if reply_format else None,
            reply_start=reply_start,
            template_variables=thinking_variables(self.thinking.type != "disabled" if self.thinking else None),
        )
        if choice.type == "tool":
            conversation.force_tool(choice.name)
        else:
            conversation.tool_choice = "required" if choice.type == "any" else choice.type
        return conversation

    def generation(self) -> Settings:
        return self.settings(max_tokens=self.max_tokens, stop=self.stop_sequences)
