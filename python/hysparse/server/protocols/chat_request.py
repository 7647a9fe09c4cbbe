"""Requests to OpenAI's /v1/chat/completions."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from hysparse.server.conversation import Conversation, Message, Settings, Tool, ToolCall, ToolChoice
from hysparse.server.errors import ApiError
from hysparse.server.json_text import Json
from hysparse.server.protocols.client_tools import FREE_TEXT
from hysparse.server.protocols.content import Arguments, Content, Parts
from hysparse.server.protocols.fields import Fields, Items, Many, TokenCount, ToolName, Tools, TopLogprobs, make_tool
from hysparse.server.protocols.openai import ChoicesFields


class _Function(Fields):
    name: ToolName
    description: str = ""
    parameters: Json = {}
    strict: bool = False

    def tool(self) -> Tool:
        return make_tool(self.name, self.description, self.parameters, self.strict)


class _Tool(Fields):
    """A definition, or a mention by name. A custom tool takes free text."""

    type: str = "function"
    function: _Function | None = None
    custom: _Function | None = None

    def tool(self) -> Tool | None:
        """None for a hosted one."""
        if self.custom:
            return Tool(self.custom.name, self.custom.description, FREE_TEXT)
        if self.function is None and self.type in ("function", "custom"):
            raise ApiError(f"a tool of type {self.type} needs a field of that name")
        return self.function.tool() if self.function else None


class _AllowedTools(Fields):
    mode: ToolChoice
    tools: Tools[_Tool]


class _ToolSubset(Fields):
    allowed_tools: _AllowedTools


class _Called(Fields):
    """The model wrote it, so it may be anything."""

    name: str = ""
    arguments: Arguments = {}
    input: str | None = None

    def call(self, call_id: str) -> ToolCall:
        return ToolCall(self.name, self.arguments if self.input is None else {"input": self.input}, call_id)


class _Call(Fields):
    id: str = ""
    function: _Called = _Called()
    custom: _Called | None = None


class _Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Content = Parts()
    refusal: str = ""
    reasoning_content: str = ""
    reasoning: Content = Parts()
    tool_calls: Many[_Call] = []
    tool_call_id: str = ""
    function_call: _Called | None = None
    name: str = ""
    prefix: bool = False

    def message(self) -> Message:
        """In the older form of calls, a function's name links its result to it."""
        if self.role in ("tool", "function"):
            return Message("tool", self.content.text, call_id=self.tool_call_id or self.name)
        if self.role != "assistant":
            return self.content.message("user" if self.role == "user" else "system")
        calls = [(call.custom or call.function).call(call.id) for call in self.tool_calls]
        calls += [self.function_call.call(self.function_call.name)] if self.function_call else []
        reasoning = self.reasoning_content or self.reasoning.text or self.content.reasoning
        return Message("assistant", self.content.text or self.refusal, reasoning, calls)


def _switch(value: Any) -> Any:
    return {"enabled": value} if isinstance(value, bool) else value


class _Reasoning(Fields):
    """As OpenRouter's `reasoning` and DeepSeek's `thinking` have it."""

    effort: str | None = None
    enabled: bool | None = None
    type: str | None = None

    def wanted(self) -> bool | None:
        return self.enabled if self.type is None else self.type != "disabled"


class ChatRequest(ChoicesFields):
    messages: Items[_Message] = Field(min_length=1)
    tools: Tools[_Tool] = []
    tool_choice: ToolChoice | _ToolSubset | _Tool = Field("auto", union_mode="left_to_right")
    functions: Tools[_Function] = []
    function_call: Literal["auto", "none"] | _Function | None = None
    parallel_tool_calls: bool = True
    max_tokens: TokenCount = None
    max_completion_tokens: TokenCount = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    reasoning_effort: str | None = None
    reasoning: Annotated[_Reasoning, BeforeValidator(_switch)] = _Reasoning()
    thinking: Annotated[_Reasoning, BeforeValidator(_switch)] = _Reasoning()
    continue_final_message: bool = False
    add_generation_prompt: bool = True
    documents: Many[Json] | None = None

    @property
    def in_older_form(self) -> bool:
        """Whether a call goes back as `function_call`."""
        return bool(self.functions) and not self.tools

    def conversation(self) -> Conversation:
        thinking = self.thinking.wanted() if self.reasoning.wanted() is None else self.reasoning.wanted()
        conversation = Conversation(
            [message.message() for message in self.messages],
            [tool for each in self.tools if (tool := each.tool())] + [each.tool() for each in self.functions],
            parallel_calls=self.parallel_tool_calls and not self.in_older_form,
            effort=self.reasoning_effort or self.reasoning.effort,
            template_variables={"documents": self.documents} | self.template_variables(thinking),
        )
        if self.continue_final_message or self.messages[-1].prefix:
            conversation.continue_last()
        elif not self.add_generation_prompt:
            conversation.template_variables["add_generation_prompt"] = False
        match self.function_call or self.tool_choice:
            case _Function(name=name):
                conversation.force_tool(name)
            case _Tool() as named:
                conversation.force_tool(tool.name if (tool := named.tool()) else "")
            case _ToolSubset(allowed_tools=allowed):
                conversation.tool_choice = allowed.mode
                conversation.allowed_tools = [tool.name for each in allowed.tools if (tool := each.tool())]
            case str(choice):
                conversation.tool_choice = choice
        return conversation

    def generation(self) -> Settings:
        return self.settings(
            self.response_format.reply_schema(),
            max_tokens=self.max_completion_tokens or self.max_tokens,
            stop=self.stop,
            choices=self.n,
            top_logprobs=self.top_logprobs if self.logprobs else None,
        )
