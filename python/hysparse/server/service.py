"""The core that all protocols share: conversations and prompts in, orders for an engine out."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace

from hysparse.server.conversation import Conversation, Settings
from hysparse.server.dialect import Dialect
from hysparse.server.errors import ApiError, PromptTooLongError
from hysparse.text.tokenizer import Tokenizer

MAX_JOBS = 128  # of one request


@dataclass(frozen=True)
class Order:
    """One generation, in a form that another process can run."""

    prompt: "array[int]"
    settings: Settings
    rules: Conversation | None  # for a reply: its tools and schema, without the messages


class Service:
    """Thread-safe."""

    def __init__(self, tokenizer: Tokenizer, model_name: str, max_prompt: int) -> None:
        self.model_name = model_name
        self.dialect = Dialect(tokenizer)
        self.max_prompt = max_prompt
        self._tokenizer = tokenizer

    def encode(self, conversation: Conversation) -> "array[int]":
        if not conversation.messages:
            raise ApiError("there is no message to reply to")
        return self.dialect.encode(conversation)

    def reply(self, conversation: Conversation, settings: Settings) -> list[Order]:
        return self._choices(self.encode(conversation), settings, replace(conversation, messages=[]))

    def complete(self, prompts: Sequence[str | list[int]], settings: Settings) -> list[Order]:
        """A prompt is continued as it is. Its text is formatted by hand, so special tokens in it count."""
        if len(prompts) * settings.choices > MAX_JOBS:
            raise ApiError(f"a request may ask for at most {MAX_JOBS} completions")
        encode = self._tokenizer.encode
        encoded = (encode(each, parse_special=True) if isinstance(each, str) else array("i", each) for each in prompts)
        return [order for prompt in encoded for order in self._choices(prompt, settings, None)]

    def _choices(self, prompt: "array[int]", settings: Settings, rules: Conversation | None) -> list[Order]:
        if len(prompt) > self.max_prompt:
            raise PromptTooLongError(len(prompt), self.max_prompt)
        seed = settings.sampling.seed
        seeds = (None if seed is None else seed + choice for choice in range(settings.choices))
        return [
            Order(prompt, replace(settings, sampling=replace(settings.sampling, seed=each)), rules) for each in seeds
        ]
