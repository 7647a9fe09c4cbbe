"""The core that all protocols share: conversations and prompts in, orders for an engine out."""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from hysparse.server.conversation import Conversation, Settings
from hysparse.server.dialect import Dialect
from hysparse.server.errors import ApiError, PromptTooLongError
from hysparse.text.tokenizer import Tokenizer

MAX_JOBS = 128  # of one request
MAX_LOGPROBS = 1 << 20  # of one request, counting alternatives


@dataclass(frozen=True)
class Order:
    """One generation, in a form that another process can run."""

    prompt: "array[int]"
    settings: Settings
    rules: Conversation | None  # for a reply: its tools, without the messages


class Service:
    """Thread-safe."""

    def __init__(self, tokenizer: Tokenizer, model_name: str, max_prompt: int) -> None:
        self.model_name = model_name
        self.dialect = Dialect(tokenizer)
        self.max_prompt = max_prompt
        self.tokenizer = tokenizer

    def encode(self, conversation: Conversation) -> "array[int]":
        if not conversation.messages:
            raise ApiError("there is no message to reply to")
        # Only where it is new: a client sends it again with every later request.
        if kind := conversation.messages[-1].unreadable:
            raise ApiError(f"only text is supported, and the last message has a part of type {kind}")
        return self.dialect.encode(conversation, self.max_prompt)

    def reply(self, conversation: Conversation, settings: Settings) -> list[Order]:
        return self._orders([self.encode(conversation)], settings, replace(conversation, messages=[]))

    def complete(self, prompts: Sequence[str | list[int]], settings: Settings) -> list[Order]:
        if len(prompts) * settings.choices > MAX_JOBS:
            raise ApiError(f"a request may ask for at most {MAX_JOBS} completions")
        for prompt in prompts:
            if isinstance(prompt, str) and (estimate := self.tokenizer.far_more_than(self.max_prompt, [prompt])):
                raise PromptTooLongError(estimate, self.max_prompt)
        return self._orders(map(self._as_ids, prompts), settings, None)

    def _as_ids(self, prompt: str | list[int]) -> "array[int]":
        """A prompt is continued as it is. Its text is formatted by hand, so special tokens in it count."""
        return self.tokenizer.encode(prompt, parse_special=True) if isinstance(prompt, str) else array("i", prompt)

    def _orders(self, prompts: Iterable["array[int]"], settings: Settings, rules: Conversation | None) -> list[Order]:
        checked = []
        for prompt in prompts:
            if len(prompt) > self.max_prompt:
                raise PromptTooLongError(len(prompt), self.max_prompt)
            checked.append(prompt)
        settings, seed = self._within_logprobs(checked, settings), settings.sampling.seed
        seeds = [None if seed is None else seed + choice for choice in range(settings.choices)]
        choices = [replace(settings, sampling=replace(settings.sampling, seed=each)) for each in seeds]
        return [Order(prompt, choice, rules) for prompt in checked for choice in choices]

    def _within_logprobs(self, prompts: list["array[int]"], settings: Settings) -> Settings:
        """Refuses too many of a prompt's own, and ends replies before theirs are too many."""
        if settings.top_logprobs is None:
            return settings
        tokens = MAX_LOGPROBS // (settings.top_logprobs + 1) // settings.choices
        room = (tokens - (sum(map(len, prompts)) if settings.echo else 0)) // len(prompts)
        if room < 1:
            raise ApiError(f"a request may ask for at most {MAX_LOGPROBS} log-probabilities, counting alternatives")
        longest = self.max_prompt if settings.max_tokens is None else min(settings.max_tokens, self.max_prompt)
        return settings if longest <= room else replace(settings, max_tokens=room)
