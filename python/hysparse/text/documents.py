"""Users' data: text files, and JSONL files of texts or conversations."""

import codecs
import contextlib
import io
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hysparse.error import Error
from hysparse.text.tokenizer import Message, Tokenizer

_JSONL_SUFFIXES = (".jsonl", ".ndjson")


@dataclass(frozen=True)
class Record:
    """One line of a JSONL file."""

    path: Path
    line: int | None = None  # from 1; None for a whole file
    fields: Mapping[str, Any] = field(default_factory=dict)

    @property
    def place(self) -> str:
        return str(self.path) if self.line is None else f"{self.path}, line {self.line}"

    def error(self, reason: str) -> Error:
        return Error(f"{self.place}: {reason}")

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        """Adds the file and the line to errors."""
        try:
            yield
        except Error as error:
            raise Error(f"{self.place}: {error}", error.kind) from None


@dataclass(frozen=True)
class Document(Record):
    """A text or, if it has messages, a conversation. `fields` holds the line's other keys."""

    text: str = ""
    messages: list[Message] = field(default_factory=list)

    def encode(self, tokenizer: Tokenizer) -> list[int]:
        with self.blamed():
            return self._encode_chat(tokenizer, len(self.messages)) if self.messages else [*tokenizer.encode(self.text)]

    def replies(self, tokenizer: Tokenizer) -> list[tuple[list[int], list[range]]]:
        """Token ids, with the positions of the assistant's turns among them.

        That is one pair, unless the template rewrites earlier turns, as those do that drop old reasoning. Then a turn
        gets the context that the model would have had when it wrote it.
        """
        pairs: list[tuple[list[int], list[range]]] = []
        for index, message in enumerate(self.messages):
            if message["role"] != "assistant" or index == 0:
                continue
            with self.blamed():
                prompt, ids = self._encode_chat(tokenizer, index, True), self._encode_chat(tokenizer, index + 1)
            start = next((i for i, (a, b) in enumerate(zip(prompt, ids, strict=False)) if a != b), len(prompt))
            earlier = pairs.pop()[1] if pairs and ids[: len(pairs[-1][0])] == pairs[-1][0] else []
            pairs.append((ids, [*earlier, range(start, len(ids))]))
        return pairs

    def _encode_chat(self, tokenizer: Tokenizer, count: int, invite_reply: bool = False) -> list[int]:
        tools = self.fields.get("tools") or None
        return [*tokenizer.encode_chat(self.messages[:count], tools=tools, add_generation_prompt=invite_reply)]


def decoded(stream: io.BufferedReader) -> io.TextIOWrapper:
    """Without a byte-order mark, and with Unix line ends. Stray bytes, common in logs, become U+FFFD."""
    wide = stream.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return io.TextIOWrapper(stream, "utf-16" if wide else "utf-8-sig", errors="replace")


def read_records(path: Path) -> Iterator[Record]:
    with decoded(path.open("rb")) as lines:
        for number, line in enumerate(lines, 1):
            if not line.strip():
                continue
            try:
                fields = json.loads(line)
            except (ValueError, RecursionError) as error:
                raise Record(path, number).error(f"not valid JSON: {getattr(error, 'msg', error)}") from None
            if not isinstance(fields, dict):
                raise Record(path, number).error("not a JSON object")
            yield Record(path, number, fields)


def read_documents(paths: str | os.PathLike[str] | Iterable[str | os.PathLike[str]]) -> Iterator[Document]:
    """A .jsonl file has a document on each line, with `text` or `messages`. Any other file is one text."""
    for path in map(Path, [paths] if isinstance(paths, str | os.PathLike) else paths):
        empty = True
        for document in map(_document, read_records(path)) if path.suffix.lower() in _JSONL_SUFFIXES else _text(path):
            if document.text or document.messages:
                empty = False
                yield document
        if empty:
            raise Error(f"{path} is empty")


def read_messages(record: Record, messages: Any) -> list[Message]:
    """Checks OpenAI's form of messages, and gives the one that chat templates take."""
    if not isinstance(messages, list) or not messages:
        raise record.error("the messages must be a list of at least one")
    result = []
    for number, message in enumerate(messages, 1):
        try:
            result.append(_message(message))
        except (AttributeError, KeyError, TypeError, ValueError):
            reason = "needs a role, text as its content, and a JSON object as each call's arguments"
            raise record.error(f"message {number} {reason}") from None
    return result


def _text(path: Path) -> Iterator[Document]:
    with decoded(path.open("rb")) as stream:
        text = stream.read()
    if "\0" in text:
        raise Error(f"{path} is not text: give a text file, or a .jsonl file")
    yield Document(path, text=text)


def _document(record: Record) -> Document:
    fields = dict(record.fields)
    text, messages = fields.pop("text", None), fields.pop("messages", None)
    if messages is not None:
        return Document(record.path, record.line, fields, messages=read_messages(record, messages))
    if not isinstance(text, str):
        raise record.error('needs "text", a string, or "messages", a list')
    return Document(record.path, record.line, fields, text)


def _message(message: Any) -> Message:
    content = message.get("content") or ""
    result = {key: value for key, value in message.items() if value is not None}
    result["content"] = content if isinstance(content, str) else "".join(part["text"] for part in content)
    if not isinstance(message["role"], str):
        raise TypeError
    for call in message.get("tool_calls") or []:
        function = call.get("function", call)
        if isinstance(function.get("arguments"), str):
            function["arguments"] = json.loads(function["arguments"] or "{}")
    return result
