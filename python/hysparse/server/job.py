"""One generation, read on a thread of its own and turned into events."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from hysparse import Output, Stream
from hysparse.server.conversation import Settings
from hysparse.server.events import EndReason, Event, Finished, Logprob, Logprobs, Progress, Reasoning, Text
from hysparse.server.reader import Reader
from hysparse.server.vocabulary import Vocabulary

_LOGPROBS_AT_ONCE = 16  # tokens in an event, so that none takes the event loop long to write
_PROGRESS_SECONDS = 0.1


@dataclass
class Job:
    stream: Stream
    prompt: Sequence[int]
    settings: Settings
    vocabulary: Vocabulary
    reader: Reader

    def events(self, streamed: bool) -> Iterator[Event]:
        """Blocks while the engine works. Ends early, with no `Finished`, if the stream is cancelled."""
        reasoning: list[str] = []
        reused: tuple[tuple[int, int, str], ...] = ()
        due = 0.0
        with self.stream:
            self.reader.begin(self.stream)
            for index, output in enumerate(self.stream):
                if output.finish_reason == "cancelled":
                    return
                parts = self.reader.take(self.stream, output)
                reused += tuple((it.first, it.end, "spliced" if it.spliced else "exact") for it in output.reused)
                if output.usage.completion_tokens <= 1 or time.monotonic() > due:
                    due = time.monotonic() + _PROGRESS_SECONDS
                    yield self._progress(output, reused)
                if index == 0:
                    yield from self._echo()
                yield from self._logprobs(output)
                reasoning += [part.text for part in parts if isinstance(part, Reasoning)]
                yield from parts
                if output.finish_reason:
                    yield self._finished(output, self._progress(output, reused), "".join(reasoning))
                elif streamed and (draft := self.reader.parser.draft()):
                    yield draft

    def _progress(self, output: Output, reused: tuple[tuple[int, int, str], ...]) -> Progress:
        usage = output.usage
        return Progress(
            len(self.prompt),
            usage.cached_tokens,
            usage.spliced_tokens,
            reused,
            output.prefilled_tokens,
            usage.completion_tokens,
            usage.prefill_seconds,
            usage.decode_seconds,
            usage.drafted_tokens,
            usage.accepted_tokens,
        )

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

    def _finished(self, output: Output, usage: Progress, reasoning: str) -> Finished:
        parser = self.reader.parser
        reason: EndReason = "tool_calls" if parser.has_calls else "stop_string" if parser.stop_string else "stop"
        if output.finish_reason == "length" and not parser.complete:
            reason = "length" if usage.completion_tokens == self.settings.max_tokens else "context"
        reasoning_tokens = min(len(self.vocabulary.tokenizer.encode(reasoning, bos=False)), usage.completion_tokens)
        return Finished(reason, parser.stop_string if reason == "stop_string" else None, usage, reasoning_tokens)
