"""One generation, read on a thread of its own and turned into events."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from hysparse import Output, Stream
from hysparse.server.conversation import Settings
from hysparse.server.events import EndReason, Event, Finished, Logprob, Logprobs, Part, Reasoning, Started, Text
from hysparse.server.masks import Masks
from hysparse.server.reply_parser import ReplyParser
from hysparse.server.syntax.harmony import HarmonyParser
from hysparse.server.vocabulary import Vocabulary

_LOGPROBS_AT_ONCE = 16  # tokens in an event, so that none takes the event loop long to write


@dataclass
class Job:
    stream: Stream
    prompt: Sequence[int]
    settings: Settings
    vocabulary: Vocabulary
    parser: ReplyParser | HarmonyParser
    masks: Masks
    _parts: list[Part] = field(default_factory=list, init=False)  # not yet reported
    _reasoning: list[str] = field(default_factory=list, init=False)

    def events(self) -> Iterator[Event]:
        """Blocks while the engine works. Ends early, with no `Finished`, if the stream is cancelled."""
        self.stream.until = self._read
        with self.stream:
            self._allow_next()
            for index, output in enumerate(self.stream):
                if output.finish_reason == "cancelled":
                    return
                if self.masks.needed and output.tokens and not output.finish_reason and not self.parser.complete:
                    self.masks.advance([token.id for token in output.tokens])
                    self._allow_next(output.guesses)
                if index == 0:
                    yield Started(output.usage.cached_tokens, output.usage.spliced_tokens)
                    yield from self._echo()
                yield from self._logprobs(output)
                yield from self._new_parts(output)
                if output.finish_reason:
                    yield self._finished(output)

    def _read(self, text: str) -> bool:
        self._parts += self.parser.feed(text)
        return self.parser.complete

    def _allow_next(self, guesses: Sequence[int] = ()) -> None:
        if not self.masks.needed:
            return
        if masks := self.masks.next(guesses):
            self.stream.allow(*masks)
        else:
            self.stream.finish()

    def _echo(self) -> Iterator[Event]:
        if self.settings.echo:
            yield Text(self.vocabulary.tokenizer.decode(self.prompt, keep_special=True))
            if self.settings.top_logprobs is not None:
                yield Logprobs([Logprob(self.vocabulary.bytes_of(self.prompt[0]), None)])

    def _logprobs(self, output: Output) -> Iterator[Event]:
        if self.settings.top_logprobs is not None and (tokens := output.prompt_logprobs + output.tokens):
            # Scoring clients count positions from the end of an echo, so there even a final stop token has its entry.
            ends = () if self.settings.echo or self.settings.ignore_eos else self.vocabulary.eos_tokens
            for start in range(0, len(tokens), _LOGPROBS_AT_ONCE):
                some = tokens[start : start + _LOGPROBS_AT_ONCE]
                yield Logprobs([self.vocabulary.scored(token) for token in some if token.id not in ends])

    def _new_parts(self, output: Output) -> Iterator[Event]:
        if output.finish_reason:
            self._parts += self.parser.feed("", last=True, cut=output.finish_reason == "length")
        parts, self._parts = self._parts, []
        self._reasoning += [part.text for part in parts if isinstance(part, Reasoning)]
        yield from parts

    def _finished(self, output: Output) -> Finished:
        stop_string = self.parser.stop_string
        reason: EndReason = "tool_calls" if self.parser.has_calls else "stop_string" if stop_string else "stop"
        if output.finish_reason == "length" and not self.parser.complete:
            reason = "length" if output.usage.completion_tokens == self.settings.max_tokens else "context"
        usage = output.usage
        reasoning_tokens = len(self.vocabulary.tokenizer.encode("".join(self._reasoning), bos=False))
        return Finished(
            reason,
            stop_string if reason == "stop_string" else None,
            len(self.prompt),
            usage.cached_tokens,
            usage.spliced_tokens,
            usage.completion_tokens,
            min(reasoning_tokens, usage.completion_tokens),
            usage.prefill_seconds,
        )
