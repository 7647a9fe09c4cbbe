"""What a generation reports, for every protocol to put in its own words."""

from dataclasses import dataclass
from typing import Literal

from hysparse.server.conversation import ToolCall

EndReason = Literal["stop", "stop_string", "tool_calls", "length", "context"]


@dataclass(frozen=True)
class Started:
    cached_tokens: int = 0
    spliced_tokens: int = 0


@dataclass(frozen=True)
class Text:
    text: str


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class Logprob:
    token: bytes
    logprob: float | None  # a prompt's first token has none
    top: tuple["Logprob", ...] = ()


@dataclass(frozen=True)
class Logprobs:
    tokens: list[Logprob]


@dataclass(frozen=True)
class Finished:
    reason: EndReason
    stop_string: str | None
    prompt_tokens: int
    cached_tokens: int
    spliced_tokens: int
    completion_tokens: int
    reasoning_tokens: int
    prefill_seconds: float


Part = Text | Reasoning | ToolCall
Event = Started | Part | Logprobs | Finished
