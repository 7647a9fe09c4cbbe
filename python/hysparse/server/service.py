"""The core that all protocols share: prompts in, jobs out."""

from array import array
from collections.abc import Sequence
from dataclasses import replace

from hysparse import Engine
from hysparse.server.conversation import Conversation, Settings
from hysparse.server.dialect import Dialect
from hysparse.server.errors import ApiError, PromptTooLongError
from hysparse.server.grammar import Constraint, needs_grammar, reply_grammar
from hysparse.server.job import Job
from hysparse.server.reply_parser import ReplyParser
from hysparse.server.syntax.detection import ReasoningSyntax
from hysparse.server.syntax.lark import Lark
from hysparse.server.vocabulary import Vocabulary

MAX_JOBS = 128  # of one request
_TAIL_TOKENS = 32  # hold a reasoning marker even if each token is a byte


class Service:
    """Thread-safe. If starting one of a request's jobs fails, the others are dropped, which cancels them."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.model_name = engine.options.model or engine.folder.name
        self.dialect = Dialect(engine.tokenizer)
        self.max_prompt = min(engine.info.max_context, engine.info.cache_capacity)
        self._vocabulary = Vocabulary(engine)
        calls, reasoning = self.dialect.calls, self.dialect.reasoning
        self._call_tokens = self._vocabulary.single_tokens([calls.opener, calls.closer, *calls.inner_markers])
        self._reasoning_tokens = self._vocabulary.single_tokens(
            [reasoning.opener, reasoning.closer] if reasoning else []
        )

    def encode(self, conversation: Conversation) -> "array[int]":
        if not conversation.messages:
            raise ApiError("there is no message to reply to")
        return self.dialect.encode(conversation)

    def reply(self, conversation: Conversation, settings: Settings) -> list[Job]:
        prompt = self._fitting(self.encode(conversation))
        reasoning = None if conversation.reply_start else self.dialect.reasoning
        in_reasoning = reasoning is not None and self._opens_reasoning(prompt, reasoning)
        tools = conversation.callable_tools()
        calls = self.dialect.calls if tools else None
        markers = (self._call_tokens if calls else {}) | (self._reasoning_tokens if reasoning else {})
        grammar = None
        if needs_grammar(conversation):
            special = self._vocabulary.guidance.is_special_token
            lark = Lark({marker: token for marker, token in markers.items() if special(token)})
            grammar = reply_grammar(lark, conversation, self.dialect.calls, reasoning, in_reasoning)
        return [
            self._start(
                prompt,
                settings,
                choice,
                ReplyParser(reasoning, calls, tools, in_reasoning, one_call=not conversation.parallel_calls),
                Constraint(self._vocabulary.guidance, grammar) if grammar else None,
                set(markers.values()),
            )
            for choice in range(settings.choices)
        ]

    def complete(self, prompts: Sequence[str | list[int]], settings: Settings) -> list[Job]:
        """A prompt is continued as it is. Its text is formatted by hand, so special tokens in it count."""
        if len(prompts) * settings.choices > MAX_JOBS:
            raise ApiError(f"a request may ask for at most {MAX_JOBS} completions")
        encode = self.engine.tokenizer.encode
        encoded = [
            self._fitting(encode(each, parse_special=True) if isinstance(each, str) else each) for each in prompts
        ]
        return [
            self._start(prompt, settings, choice, ReplyParser(), None, set())
            for prompt in encoded
            for choice in range(settings.choices)
        ]

    def _fitting(self, prompt: Sequence[int]) -> Sequence[int]:
        if len(prompt) > self.max_prompt:
            raise PromptTooLongError(len(prompt), self.max_prompt)
        return prompt

    def _opens_reasoning(self, prompt: Sequence[int], syntax: ReasoningSyntax) -> bool:
        tail = self.engine.tokenizer.decode(prompt[-_TAIL_TOKENS:], keep_special=True)
        return tail.rstrip().endswith(syntax.opener + syntax.label)

    def _start(
        self,
        prompt: Sequence[int],
        settings: Settings,
        choice: int,
        parser: ReplyParser,
        constraint: Constraint | None,
        markers: set[int],
    ) -> Job:
        seed = settings.sampling.seed
        stream = self.engine.stream(
            prompt,
            max_tokens=settings.max_tokens,
            sampling=replace(settings.sampling, seed=None if seed is None else seed + choice),
            stop=settings.stop,
            ignore_eos=settings.ignore_eos,
            top_logprobs=settings.top_logprobs or 0,
            prompt_logprobs=settings.echo and settings.top_logprobs is not None,
            masked=constraint is not None,
            keep_special=markers,
            cache_salt=settings.cache_salt,
        )
        return Job(stream, prompt, settings, self._vocabulary, parser, constraint)
