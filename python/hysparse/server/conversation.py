"""What every protocol's request becomes."""

from dataclasses import dataclass, field
from typing import Literal

from hysparse.options import Sampling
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


@dataclass(frozen=True)
class Tool:
    name: str
    description: str = ""
    parameters: Json = field(default_factory=dict)
    strict: bool = False


@dataclass
class Conversation:
    messages: list[Message]
    tools: list[Tool] = field(default_factory=list)
    tool_choice: ToolChoice = "auto"
    allowed_tools: list[str] | None = None  # the rest are still shown, so that the cached prompt matches
    parallel_calls: bool = True
    schema: Json | None = None  # of the reply's text
    reply_start: str = ""  # text that the reply continues
    template_variables: Json = field(default_factory=dict)

    def force_tool(self, name: str) -> None:
        self.tool_choice, self.allowed_tools, self.parallel_calls = "required", [name], False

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
    choices: int = 1
    top_logprobs: int | None = None  # None: no log-probabilities at all
    echo: bool = False
    ignore_eos: bool = False
    cache_salt: str = ""
    full_compute: bool = False
