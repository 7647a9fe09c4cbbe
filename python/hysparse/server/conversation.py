"""What every protocol's request becomes."""

from dataclasses import dataclass, field
from typing import Any, Literal

from hysparse.options import Sampling
from hysparse.server.errors import ApiError
from hysparse.server.json_text import Json

Role = Literal["system", "user", "assistant", "tool"]
ToolChoice = Literal["auto", "none", "required"]


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: Json
    id: str = ""


@dataclass
class Message:
    role: Role
    content: str = ""
    reasoning: str = ""
    calls: list[ToolCall] = field(default_factory=list)
    call_id: str = ""  # the call that a tool message answers
    unreadable: str = ""  # the type of a part that is not text, for which the content has a note


@dataclass(frozen=True)
class Tool:
    name: str
    description: str = ""
    parameters: Json = field(default_factory=dict)
    strict: bool = False
    enforced: bool = False  # a grammar holds calls to its parameters

    def definition(self) -> Json:
        return {"name": self.name, "description": self.description, "parameters": self.parameters}


@dataclass(frozen=True)
class Shape:
    """What a reply's text must be."""

    kind: Literal["json", "regex", "choice", "grammar"]
    value: Any  # a schema, a pattern, a list of texts, or GBNF or Lark


@dataclass
class Conversation:
    messages: list[Message]
    tools: list[Tool] = field(default_factory=list)
    tool_choice: ToolChoice = "auto"
    allowed_tools: list[str] | None = None  # the rest are still shown, so that the cached prompt matches
    parallel_calls: bool = True
    effort: str | None = None  # of reasoning
    reply_start: str = ""  # text that the reply continues
    template_variables: Json = field(default_factory=dict)

    def force_tool(self, name: str) -> None:
        self.tool_choice, self.allowed_tools, self.parallel_calls = "required", [name], False

    def continue_last(self) -> None:
        if self.messages[-1].role != "assistant" or self.messages[-1].calls:
            raise ApiError("only an assistant's text can be continued")
        self.reply_start = self.messages.pop().content

    def callable_tools(self) -> list[Tool]:
        if self.tool_choice == "none":
            return []
        return [tool for tool in self.tools if self.allowed_tools is None or tool.name in self.allowed_tools]


@dataclass
class Settings:
    """How to generate."""

    sampling: Sampling
    max_tokens: int | None = None  # None: until the context ends
    stop: list[str] = field(default_factory=list)
    stop_tokens: list[int] = field(default_factory=list)
    allowed_tokens: list[int] = field(default_factory=list)  # empty: all
    min_tokens: int = 0
    shape: Shape | None = None
    choices: int = 1
    top_logprobs: int | None = None  # None: no log-probabilities at all
    echo: bool = False
    ignore_eos: bool = False
    cache_salt: str = ""
    full_compute: bool = False
