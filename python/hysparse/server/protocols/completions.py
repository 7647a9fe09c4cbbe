"""OpenAI's /v1/completions."""

import codecs
from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from hysparse.server.conversation import Settings
from hysparse.server.events import Event, Finished, Logprob, Logprobs, Progress, Text
from hysparse.server.json_text import Json
from hysparse.server.protocols.fields import MAX_CHOICES, Many, TokenId, TopLogprobs, at_most, no_limit
from hysparse.server.protocols.openai import ChoicesFields, ChoicesWriter, token_text


def _batched(prompt: Any) -> Any:
    return prompt if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int) else [prompt]


class CompletionRequest(ChoicesFields):
    prompt: Annotated[Many[Many[TokenId] | str], BeforeValidator(at_most(MAX_CHOICES)), BeforeValidator(_batched)]
    max_tokens: Annotated[Annotated[int, Field(ge=0, lt=2**63)] | None, BeforeValidator(no_limit)] = 16
    logprobs: TopLogprobs | None = None
    echo: bool = False
    suffix: str = Field("", max_length=0)

    def generation(self) -> Settings:
        return self.settings(
            self.response_format.reply_schema(),
            max_tokens=self.max_tokens,
            stop=self.stop,
            choices=self.n,
            top_logprobs=self.logprobs,
            echo=self.echo,
        )


def _top_by_text(token: Logprob) -> dict[str, float | None] | None:
    """Holds the token itself too. Of two tokens with the same text, the likelier counts."""
    if token.logprob is None:
        return None
    top: dict[str, float | None] = {}
    for other in (*token.top, token):
        top.setdefault(token_text(other.token), other.logprob)
    return top


class _Offsets:
    """Counts the characters before each token."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._length = 0

    def of(self, tokens: list[Logprob]) -> list[int]:
        offsets = []
        for token in tokens:
            offsets.append(self._length)
            self._length += len(self._decoder.decode(token.token))
        return offsets


class CompletionWriter(ChoicesWriter):
    id_prefix = "cmpl-"
    reply_object = chunk_object = "text_completion"

    def __init__(self, request: CompletionRequest) -> None:
        choices: list[Json] = [
            {"index": index, "text": "", "logprobs": None if request.logprobs is None else self._columns([], [])}
            for index in range(len(request.prompt) * request.n)
        ]
        super().__init__(request, choices)
        self._offsets = [_Offsets() for _ in choices]

    def write(self, choice: int, event: Event) -> Iterator[Json]:
        match event:
            case Progress():
                yield from self._progress(choice, event)
            case Text(text):
                self._choices[choice]["text"] += text
                yield self._chunk(choice, text=text)
            case Logprobs(tokens):
                columns = self._columns(tokens, self._offsets[choice].of(tokens))
                for name, column in columns.items():
                    self._choices[choice]["logprobs"][name] += column
                yield self._chunk(choice, logprobs=columns)
            case Finished():
                yield self._finish(choice, event)

    @staticmethod
    def _columns(tokens: list[Logprob], offsets: list[int]) -> Json:
        return {
            "tokens": [token_text(token.token) for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [_top_by_text(token) for token in tokens],
            "text_offset": offsets,
        }

    def _chunk(self, choice: int, **fields: Any) -> Json:
        return self._envelope([{"index": choice, "text": "", "logprobs": None, "finish_reason": None, **fields}])
