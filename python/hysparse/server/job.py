"""One generation, read on a thread of its own and turned into events."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from hysparse import Output, Stream
from hysparse.server.conversation import Settings
from hysparse.server.events import EndReason, Event, Finished, Logprob, Logprobs, Reasoning, Started, Text
from hysparse.server.grammar import Constraint
from hysparse.server.reply_parser import ReplyParser
from hysparse.server.vocabulary import Vocabulary


@dataclass
class Job:
    stream: Stream
    prompt: Sequence[int]
    settings: Settings
    vocabulary: Vocabulary
    parser: ReplyParser
    constraint: Constraint | None
    _reasoning: list[str] = field(default_factory=list, init=False)

    def events(self) -> Iterator[Event]:
        """Blocks while the engine works. Ends early, with no `Finished`, if the stream is cancelled."""
        with self.stream:
            self._allow_next()
            for index, output in enumerate(self.stream):
                if output.finish_reason == "cancelled":
                    return
                if self.constraint and output.tokens and not output.finish_reason:
                    self.constraint.advance([token.id for token in output.tokens])
                    self._allow_next()
                if index == 0:
                    yield Started(output.usage.cached_tokens, output.usage.spliced_tokens)
                    yield from self._echo()
                yield from self._logprobs(output)
                yield from self._parts(output)
                if output.finish_reason:
                    yield self._finished(output)

    def _allow_next(self) -> None:
        if self.constraint is None:
            return
        if self.constraint.complete:
            self.stream.finish()
        else:
            self.stream.allow(self.constraint.mask())

    def _echo(self) -> Iterator[Event]:
        if self.settings.echo:
            yield Text(self.vocabulary.tokenizer.decode(self.prompt, keep_special=True))
            if self.settings.top_logprobs is not None:
                yield Logprobs([Logprob(self.vocabulary.bytes_of(self.prompt[0]), None)])

    def _logprobs(self, output: Output) -> Iterator[Event]:
        if self.settings.top_logprobs is not None and (tokens := output.prompt_logprobs + output.tokens):
            # Scoring clients count positions from the end of an echo, so there even a final stop token has its entry.
            ends = () if self.settings.echo or self.settings.ignore_eos else self.vocabulary.eos_tokens
            yield Logprobs([self.vocabulary.scored(token) for token in tokens if token.id not in ends])

    def _parts(self, output: Output) -> Iterator[Event]:
        parts = self.parser.feed(output.text, last=output.finish_reason is not None)
        self._reasoning += [part.text for part in parts if isinstance(part, Reasoning)]
        if self.parser.complete:
            self.stream.finish()
        yield from parts

    def _finished(self, output: Output) -> Finished:
        reason: EndReason = "tool_calls" if self.parser.has_calls else "stop_string" if output.stop_string else "stop"
        if output.finish_reason == "length" and not self.parser.complete:
            reason = "length"
        usage = output.usage
        reasoning_tokens = len(self.vocabulary.tokenizer.encode("".join(self._reasoning), bos=False))
        return Finished(
            reason,
            output.stop_string if reason == "stop_string" else None,
            len(self.prompt),
            usage.cached_tokens,
            usage.spliced_tokens,
            usage.completion_tokens,
            min(reasoning_tokens, usage.completion_tokens),
            usage.prefill_seconds,
        )
