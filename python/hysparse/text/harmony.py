"""Harmony, gpt-oss's format. A reply is several messages, each with a header that names its channel and recipient."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from hysparse.text.decoder import Decoder
from hysparse.text.tokenizer import Tokenizer

START, CHANNEL, CONSTRAIN, MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
END, CALL, RETURN = "<|end|>", "<|call|>", "<|return|>"
MARKERS = (START, CHANNEL, CONSTRAIN, MESSAGE, END, CALL, RETURN)
ENDERS = (END, CALL, RETURN, START)

NEXT = f"{END}{START}assistant"
ANALYSIS, FINAL = f"{CHANNEL}analysis{MESSAGE}", f"{CHANNEL}final{MESSAGE}"
NO_REASONING = ANALYSIS + NEXT

_ENDER = re.compile("|".join(map(re.escape, ENDERS)))
_CHANNEL = re.compile(rf"{re.escape(CHANNEL)}\s*(\w+)")
_RECIPIENT = re.compile(r"\bto=(?:functions\.)?([^\s<]+)")


def speaks_harmony(tokenizer: Tokenizer) -> bool:
    return f"{CHANNEL}analysis" in (tokenizer.chat_template() or "")


@dataclass(frozen=True)
class Piece:
    """Some of a message's text."""

    text: str
    is_reasoning: bool = False
    recipient: str | None = None  # the tool that it calls
    ends_message: bool = False


class Messages:
    """Takes a reply apart as it arrives. It begins with a header, or else inside the answer."""

    def __init__(self, in_answer: bool = False) -> None:
        self._header = FINAL if in_answer else None
        self._pending = ""
        self._is_first = not in_answer

    def feed(self, text: str, last: bool = False) -> Iterator[Piece]:
        self._pending += text
        while True:
            if self._header is None:
                header, found, rest = self._pending.partition(MESSAGE)
                if not found:
                    if last and self._is_first and CHANNEL not in header:  # the model ignored the format
                        yield Piece(header, ends_message=True)
                    return
                self._header, self._pending, self._is_first = header, rest, False
            channel, recipient = (pattern.search(self._header) for pattern in (_CHANNEL, _RECIPIENT))
            kind = (bool(channel and channel[1] == "analysis"), recipient[1] if recipient else None)
            if not (ender := _ENDER.search(self._pending)):
                break
            yield Piece(self._pending[: ender.start()], *kind, ends_message=True)
            self._header, self._pending = None, self._pending[ender.end() :]
        start = self._pending.rfind("<")
        if last or start < 0 or not any(each.startswith(self._pending[start:]) for each in ENDERS):
            start = len(self._pending)
        text, self._pending = self._pending[:start], self._pending[start:]
        yield Piece(text, *kind, ends_message=last)


class AnswerDecoder(Decoder):
    """Gives only what a reply says to the user."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        markers = [token for marker in MARKERS for token in tokenizer.encode(marker, parse_special=True, bos=False)]
        super().__init__(tokenizer)
        self._whole = Decoder(tokenizer, keep_special=markers)
        self._messages = Messages()

    def add(self, token: int) -> str:
        return self._answer(self._whole.add(token), last=False)

    def rest(self) -> str:
        return self._answer(self._whole.rest(), last=True)

    def _answer(self, text: str, last: bool) -> str:
        pieces = self._messages.feed(text, last)
        return "".join(piece.text for piece in pieces if not piece.is_reasoning and piece.recipient is None)
