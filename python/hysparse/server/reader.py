"""Holds one reply to its grammar, and splits it into parts. The server and the library both use it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from hysparse import Engine, Output, Stream
from hysparse.server.conversation import Conversation, Settings
from hysparse.server.dialect import Dialect
from hysparse.server.enforcement import enforced
from hysparse.server.events import Part
from hysparse.server.grammar import Constraint, needs_grammar, reply_grammar
from hysparse.server.masks import Masks
from hysparse.server.reply_parser import ReplyParser
from hysparse.server.syntax.detection import ReasoningSyntax
from hysparse.server.syntax.harmony import HarmonyParser
from hysparse.server.syntax.json_calls import Hermes
from hysparse.server.syntax.lark import Lark
from hysparse.server.vocabulary import Vocabulary

_TAIL_TOKENS = 32  # hold a reasoning marker even if each token is a byte


@dataclass
class Reader:
    parser: ReplyParser | HarmonyParser
    masks: Masks
    markers: set[int]  # special tokens that the stream must leave in its text
    _parts: list[Part] = field(default_factory=list, init=False)  # not yet taken

    def begin(self, stream: Stream) -> None:
        stream.until = self._feed
        self._allow_next(stream)

    def take(self, stream: Stream, output: Output) -> list[Part]:
        """Must see each of the stream's outputs, since the next token may wait for its mask."""
        if output.finish_reason:
            self._parts += self.parser.feed("", last=True, cut=output.finish_reason != "stop")
        elif self.masks.needed and output.tokens and not self.parser.complete:
            self.masks.advance([token.id for token in output.tokens])
            self._allow_next(stream, output.guesses)
        parts, self._parts = self._parts, []
        return parts

    def _feed(self, text: str) -> bool:
        self._parts += self.parser.feed(text)
        return self.parser.complete

    def _allow_next(self, stream: Stream, guesses: Sequence[int] = ()) -> None:
        if not self.masks.needed:
            return
        if masks := self.masks.next(guesses):
            stream.allow(*masks)
        else:
            stream.finish()


class Readers:
    """Makes the readers of one engine's replies. Thread-safe."""

    def __init__(self, engine: Engine) -> None:
        self.dialect = Dialect(engine.tokenizer)
        self.vocabulary = Vocabulary(engine)
        self._size = engine.info.vocab_size
        calls, reasoning = self.dialect.calls, self.dialect.reasoning
        self._call_tokens = self.vocabulary.single_tokens([calls.opener, calls.closer, *calls.inner_markers])
        self._reasoning_tokens = self.vocabulary.single_tokens(
            [reasoning.opener, reasoning.closer] if reasoning else []
        )

    def make(self, prompt: Sequence[int], settings: Settings, conversation: Conversation | None) -> Reader:
        # A plain completion has no messages, so the grammar must not ask for their headers.
        shape, syntax = settings.shape, self.dialect.calls if conversation else Hermes()
        rules = conversation or Conversation([])
        reasoning = self.dialect.reasoning if conversation and not rules.reply_start else None
        in_reasoning = reasoning is not None and self._opens_reasoning(prompt, reasoning)
        in_messages = self.dialect.speaks_harmony and conversation is not None
        markers = self._call_tokens if rules.callable_tools() or in_messages else {}
        markers = markers | (self._reasoning_tokens if reasoning else {})
        constraint = None
        if needs_grammar(rules, shape):
            rules = replace(rules, tools=[enforced(tool, syntax) for tool in rules.callable_tools()])
            guidance = self.vocabulary.guidance
            lark = Lark({marker: token for marker, token in markers.items() if guidance.is_special_token(token)})
            constraint = Constraint(guidance, reply_grammar(lark, rules, shape, syntax, reasoning, in_reasoning))
        tools = rules.callable_tools()
        stop = () if shape else settings.stop  # what they cut would no longer have its shape
        parser = (
            HarmonyParser(tools, bool(rules.reply_start), stop)
            if in_messages
            else ReplyParser(reasoning, syntax if tools else None, tools, in_reasoning, not rules.parallel_calls, stop)
        )
        masks = Masks(constraint, settings, self.vocabulary.eos_tokens, self._size)
        return Reader(parser, masks, set(markers.values()))

    def _opens_reasoning(self, prompt: Sequence[int], syntax: ReasoningSyntax) -> bool:
        tail = self.vocabulary.tokenizer.decode(prompt[-_TAIL_TOKENS:], keep_special=True)
        return tail.rstrip().endswith(syntax.opener + syntax.label)
