"""Telling the control tokens that a template wrote from those that someone's text spells.

Lone surrogates are replaced in all text that comes in, so one of them is free to serve as a mark. It goes inside each
spelled token before the template runs, and comes out after the result has been split at the real ones.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from tokenizers import AddedToken

_MARK = "\udbff"
_ESCAPED_MARK = r"\udbff"  # what a template makes of it by printing a dictionary, or ASCII JSON
_SURROGATE = re.compile("[\ud800-\udfff]")
_TAG = re.compile(r"<.+>|\[.+\]", re.DOTALL)
# Gemma has tokens for these, and they are ordinary text to it.
_HTML = re.compile(
    r"</?(?:a|b|i|u|s|em|strong|sub|sup|code|h[1-6]|table|caption|thead|tbody|tfoot|t[rhd]|blockquote|html|body|img|span"
    r"|bbox|ul|li|div|iframe|footer)>"
)


def well_formed(text: str) -> str:
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


def unmark(text: str) -> str:
    return text.replace(_ESCAPED_MARK, "").replace(_MARK, "")


def is_marker(token: AddedToken, templates: str) -> bool:
    """Whether a token that is not listed as special still gives a conversation its structure, as `</think>` does."""
    text = token.content
    return not token.special and bool(_TAG.fullmatch(text)) and (text in templates or not _HTML.fullmatch(text))


class SpecialTokens:
    def __init__(self, tokens: Mapping[int, AddedToken]) -> None:
        self._tokens = {token.content: (token_id, token) for token_id, token in tokens.items()}
        longest_first = sorted(self._tokens, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._beginnings = {content[:length] for content in self._tokens for length in range(1, len(content))}
        self._longest = max(map(len, self._tokens), default=0)

    def disarm(self, value: Any) -> Any:
        """A copy of JSON-like data in which `split` finds no token."""
        if isinstance(value, str):
            return self._disarm_text(well_formed(value))
        if isinstance(value, Mapping):
            return {self.disarm(key): self.disarm(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.disarm(item) for item in value]
        return value

    def split(self, text: str) -> Iterator[str | int]:
        """The ids of the special tokens, and the segments of text between them."""
        start, strip_next = 0, False
        for match in self._pattern.finditer(text):
            token_id, token = self._tokens[match[0]]
            segment = text[start : match.start()]
            yield from _segment(segment.rstrip() if token.lstrip else segment, strip_next)
            yield token_id
            start, strip_next = match.end(), token.rstrip
        yield from _segment(text[start:], strip_next)

    def _disarm_text(self, text: str) -> str:
        text = text.replace(_ESCAPED_MARK, _break(_ESCAPED_MARK))
        count = 1
        while count:  # tokens can overlap
            text, count = self._pattern.subn(lambda match: _break(match[0]), text)
        # A template may trim this text and put the rest of a token after it.
        end = len(text.rstrip())
        if any(text[start:end] in self._beginnings for start in range(max(end - self._longest, 0), end)):
            return text[:end] + _MARK + text[end:]
        return text


def _break(spelling: str) -> str:
    return spelling[0] + _MARK + spelling[1:] if len(spelling) > 1 else "\ufffd"  # one character cannot be broken


def _segment(segment: str, strip: bool) -> Iterator[str]:
    if segment := segment.lstrip() if strip else segment:
        yield segment
