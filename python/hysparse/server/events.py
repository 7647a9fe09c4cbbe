"""What a generation reports, for every protocol to put in its own words."""

from dataclasses import dataclass
from typing import Literal

from hysparse.server.conversation import ToolCall

EndReason = Literal["stop", "stop_string", "tool_calls", "length", "context"]


@dataclass(frozen=True)
class Progress:
    """How far a generation has come. The first comes when the engine takes it up, before any other event."""

    prompt_tokens: int
    cached_tokens: int = 0
    spliced_tokens: int = 0
    reused: tuple[tuple[int, int, str], ...] = ()  # ranges of the prompt: first, end, and "exact" or "spliced"
    position: int = 0  # that prefill has reached
    completion_tokens: int = 0
    prefill_seconds: float = 0
    decode_seconds: float = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0

    @property
    def computed_tokens(self) -> int:
        """Of the prompt, so far."""
        return self.position - sum(max(0, min(end, self.position) - first) for first, end, _ in self.reused)

    @property
    def departure(self) -> int:
        """The first position at which the prompt differs from all that is cached."""
        return next((end for first, end, kind in self.reused[:1] if first == 0 and kind == "exact"), 0)

    def timings(self) -> dict[str, float]:
        """In llama.cpp's fields. The first token belongs to prefill, so the rate of decoding leaves it out."""

        def phase(name: str, tokens: int, steps: int, seconds: float) -> dict[str, float]:
            return {
                f"{name}_n": tokens,
                f"{name}_ms": 1000 * seconds,
                f"{name}_per_token_ms": 1000 * seconds / steps if steps > 0 else 0,
                f"{name}_per_second": steps / seconds if steps > 0 and seconds else 0,
            }

        drafts = {"draft_n": self.drafted_tokens, "draft_n_accepted": self.accepted_tokens}
        return {
            "cache_n": self.cached_tokens,
            **phase("prompt", self.computed_tokens, self.computed_tokens, self.prefill_seconds),
            **phase("predicted", self.completion_tokens, self.completion_tokens - 1, self.decode_seconds),
            **(drafts if self.drafted_tokens else {}),
        }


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
class CallDraft:
    """A call that is being written. Its `ToolCall` follows, unless it turns out to be broken."""

    name: str
    arguments: str  # how their JSON begins; never all of it, so that a broken call cannot be run


@dataclass(frozen=True)
class Finished:
    reason: EndReason
    stop_string: str | None
    usage: Progress
    reasoning_tokens: int


Part = Text | Reasoning | ToolCall
Event = Progress | Part | CallDraft | Logprobs | Finished
