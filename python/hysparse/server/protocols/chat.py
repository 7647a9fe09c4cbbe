"""OpenAI's /v1/chat/completions."""

from collections.abc import Iterator
from typing import Any, Literal

from pydantic import Field

from hysparse.server import json_text
from hysparse.server.conversation import Conversation, Message, Settings, ToolCall, ToolChoice
from hysparse.server.events import Event, Finished, Logprobs, Reasoning, Text
from hysparse.server.json_text import Json
from hysparse.server.protocols.fields import Arguments, Content, Fields, TokenCount, ToolName, TopLogprobs, make_tool
from hysparse.server.protocols.openai import ChoicesFields, ChoicesWriter, FormatFields, logprob_entry
from hysparse.server.protocols.writer import new_id
from hysparse.text.template import thinking_variables


class _Function(Fields):
    """A definition, a call, or a mention by name."""

    name: ToolName
    description: str = ""
    parameters: Json = {}
    strict: bool = False
    arguments: Arguments = {}


class _Tool(Fields):
    type: Literal["function"] = "function"
    id: str = ""
    function: _Function


class _AllowedTools(Fields):
    mode: ToolChoice
    tools: list[_Tool]


class _ToolSubset(Fields):
    allowed_tools: _AllowedTools


class _Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content = ""
    reasoning_content: str = ""
    reasoning: str = ""
    tool_calls: list[_Tool] = []
    tool_call_id: str = ""

    def message(self) -> Message:
        calls = [ToolCall(call.function.name, call.function.arguments, call.id) for call in self.tool_calls]
        role = "system" if self.role == "developer" else self.role
        return Message(role, self.content, self.reasoning_content or self.reasoning, calls, self.tool_call_id)


class ChatRequest(ChoicesFields):
    messages: list[_Message] = Field(min_length=1)
    tools: list[_Tool] = []
    tool_choice: ToolChoice | _Tool | _ToolSubset = "auto"
    parallel_tool_calls: bool = True
    response_format: FormatFields = FormatFields()
    max_tokens: TokenCount | None = None
    max_completion_tokens: TokenCount | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    reasoning_effort: str | None = None
    chat_template_kwargs: Json = {}

    def conversation(self) -> Conversation:
        functions = [tool.function for tool in self.tools]
        thinking = None if self.reasoning_effort is None else self.reasoning_effort != "none"
        conversation = Conversation(
            [message.message() for message in self.messages],
            [make_tool(tool.name, tool.description, tool.parameters, tool.strict) for tool in functions],
            parallel_calls=self.parallel_tool_calls,
            schema=self.response_format.reply_schema(),
            template_variables=thinking_variables(thinking) | self.chat_template_kwargs,
        )
        match self.tool_choice:
            case _Tool(function=function):
                conversation.force_tool(function.name)
            case _ToolSubset(allowed_tools=allowed):
                conversation.tool_choice = allowed.mode
                conversation.allowed_tools = [tool.function.name for tool in allowed.tools]
            case str(choice):
                conversation.tool_choice = choice
        return conversation

    def generation(self) -> Settings:
        return self.settings(
            max_tokens=self.max_completion_tokens or self.max_tokens,
            stop=self.stop,
            choices=self.n,
            top_logprobs=self.top_logprobs if self.logprobs else None,
        )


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

    def open(self) -> Iterator[Json]:
        for index in range(len(self._choices)):
            yield self._chunk(index, delta={"role": "assistant", "content": ""})

    def write(self, choice: int, event: Event) -> Iterator[Json]:
        message = self._choices[choice]["message"]
        match event:
            case Text(text):
                message["content"] += text
                yield self._chunk(choice, delta={"content": text})
            case Reasoning(text):
                message["reasoning_content"] = message.get("reasoning_content", "") + text
                yield self._chunk(choice, delta={"reasoning_content": text})
            case ToolCall(name, arguments):
                function = {"name": name, "arguments": json_text.dumps(arguments)}
                calls = message.setdefault("tool_calls", [])
                calls.append({"id": new_id("call_"), "type": "function", "function": function})
                yield self._chunk(choice, delta={"tool_calls": [{"index": len(calls) - 1, **calls[-1]}]})
            case Logprobs(tokens):
                entries = [logprob_entry(token) for token in tokens]
                self._choices[choice]["logprobs"]["content"] += entries
                yield self._chunk(choice, logprobs={"content": entries})
            case Finished():
                if "tool_calls" in message:
                    message["content"] = message["content"] or None
                yield self._finish(choice, event)

    def _chunk(self, choice: int, **fields: Any) -> Json:
        return self._envelope([{"index": choice, "delta": {}, "logprobs": None, "finish_reason": None, **fields}])
