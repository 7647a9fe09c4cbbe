"""A request under way."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from hysparse import _native
from hysparse._native import ReusedRange, ScoredToken, Usage
from hysparse.text.decoder import Decoder, StopStrings

_SIGNAL_INTERVAL = 0.1  # seconds; Python handles Ctrl-C only between waits


@dataclass
class Output:
    """What a request has produced: since the last output when streaming, else in all."""

    text: str = ""
    tokens: list[ScoredToken] = field(default_factory=list)  # a stop token is the last, and has no text
    prompt_logprobs: list[ScoredToken] = field(default_factory=list)  # from the prompt's second token on
    prefilled_tokens: int = 0  # so far
    usage: Usage = field(default_factory=Usage)  # so far
    finish_reason: str | None = None  # "stop", "length" or "cancelled"
    stop_string: str | None = None  # the one that ended the text
    guesses: list[int] = field(default_factory=list)  # at what follows `tokens`, if the request is masked
    reused: list[ReusedRange] = field(default_factory=list)  # of the prompt, in the first output
    # With `tools` or a `response_schema`, these are taken out of the text.
    reasoning: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)  # as an assistant's message has them

    @classmethod
    def join(cls, parts: Iterable["Output"]) -> "Output":
        whole, texts, thoughts = cls(), [], []
        for part in parts:
            texts.append(part.text)
            thoughts.append(part.reasoning)
            whole.tool_calls += part.tool_calls
            whole.reused += part.reused
            whole.tokens += part.tokens
            whole.prompt_logprobs += part.prompt_logprobs
            whole.prefilled_tokens, whole.usage = part.prefilled_tokens, part.usage
            whole.finish_reason, whole.stop_string = part.finish_reason, part.stop_string
        whole.text, whole.reasoning = "".join(texts), "".join(thoughts)
        return whole


class Stream:
    """Yields outputs; the last has a finish reason. Leaving its `with` block, or dropping it, cancels the request.

    One thread at a time may read it. Any thread may call `cancel`, `allow` and the methods for pages.
    """

    def __init__(
        self, generation: _native.Generation, decoder: Decoder | None, stops: StopStrings, stop_tokens: set[int]
    ) -> None:
        self._generation = generation
        self._decoder = decoder
        self._stops = stops
        self._stop_tokens = stop_tokens
        self._token_count = 0
        self._cut = False  # later tokens are dropped
        self.finished = False
        # Sees the text token by token, and ends the request at the one for which it returns true.
        self.until: Callable[[str], bool] = lambda text: False
        # Sees each output before the reader does, and may change it.
        self.refine: Callable[[Stream, Output], None] = lambda stream, output: None

    def poll(self, timeout: float) -> Output | None:
        """The next output, or None if there is none within `timeout` seconds. Releases the GIL."""
        update = None if self.finished else self._generation.next(round(timeout * 1000))
        if update is None:
            return None
        output = Output("", [], update.prompt_logprobs, update.prefilled_tokens, update.usage, guesses=update.guesses)
        output.reused = update.reused
        for token in update.tokens:
            if not self._cut:
                output.tokens.append(token)
                output.text += self._add(token.id)
        output.usage.completion_tokens = self._token_count  # the engine can run a little past a cut
        if update.finish_reason is not None:
            self.finished = True
            if self._decoder and self._stops.found is None:
                rest = self._stops.add(self._decoder.rest()) + self._stops.held
                self.until(rest)
                output.text += rest
            output.stop_string = self._stops.found
            output.finish_reason = "stop" if self._cut else update.finish_reason.name
        self.refine(self, output)
        return output

    def __iter__(self) -> Iterator[Output]:
        while not self.finished:
            if output := self.poll(_SIGNAL_INTERVAL):
                yield output

    def result(self) -> Output:
        """Wait for the end, and return all that has not been read."""
        with self:
            return Output.join(self)

    def allow(self, mask: bytes, *after_guesses: bytes) -> None:
        """For a masked request: the next token is one whose bit is set, bit `id % 8` of byte `id // 8`.

        Further masks, for what would follow each of the output's guesses, let one step check those.
        """
        self._generation.allow(mask, after_guesses)

    def missing(self, timeout: float) -> list[range] | None:
        """For a request that awaits pages: the positions that no cache holds, or None until it starts."""
        gaps = self._generation.missing(round(timeout * 1000))
        return None if gaps is None else [range(gap.first, gap.end) for gap in gaps]

    def supply(self, first: int, pages: bytes) -> None:
        """Give it a prefill worker's pages. Refused if damaged, or of other tokens, weights or settings."""
        self._generation.supply(first, pages)

    def stop_waiting(self) -> None:
        """Have it compute what is still missing itself."""
        self._generation.stop_waiting()

    def finish(self) -> None:
        """End the request at the tokens read so far, with the reason "stop"."""
        self._cut = True
        self._generation.finish_at(self._token_count)

    def cancel(self) -> None:
        """End the request after the current step. What was computed stays cached."""
        self._generation.cancel()

    def __enter__(self) -> "Stream":
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    def _add(self, token: int) -> str:
        self._token_count += 1
        if self._decoder is None or token in self._stop_tokens:
            return ""
        text = self._stops.add(self._decoder.add(token))
        if self.until(text) or self._stops.found:
            self.finish()
        return text
