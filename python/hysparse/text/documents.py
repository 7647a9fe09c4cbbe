"""Users' data: text files, and JSON or JSONL files of texts or conversations."""

import contextlib
import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hysparse.error import Error
from hysparse.text.files import read_lines, read_text
from hysparse.text.tokenizer import Message, Tokenizer

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_BETWEEN_VALUES = re.compile(r"[\s,]*")


@dataclass(frozen=True)
class Record:
    """One line of a JSONL file, or one item of a JSON array."""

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


def read_records(path: Path, encoding: str | None = None) -> Iterator[Record]:
    """Whatever its name says, a file may hold an object on each line, or JSON that is spread over many."""
    lines = itertools.dropwhile(lambda numbered: not numbered[1].strip(), enumerate(read_lines(path, encoding), 1))
    for first, line in itertools.islice(lines, 1):
        if line.lstrip().startswith("[") or line.strip() == "{":
            yield from _spread_records(Record(path, first), line + "".join(rest for _, rest in lines))
        else:
            lines = itertools.chain([(first, line)], lines)  # type: ignore[assignment]
    for number, line in lines:
        if line.strip():
            with _as_json(Record(path, number)):
                yield _record(path, number, json.loads(line))


def _spread_records(start: Record, text: str) -> Iterator[Record]:
    """The items of an array, or objects one after another."""
    text, line, counted = text.strip(), start.line or 1, 0
    position, end = (1, len(text) - 1) if text[0] + text[-1] == "[]" else (0, len(text))
    while (position := _BETWEEN_VALUES.match(text, position).end()) < end:  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, position), position
        with _as_json(start):
            value, position = json.JSONDecoder().raw_decode(text, position)
        yield _record(start.path, line, {"text": value} if isinstance(value, str) else value)


@contextlib.contextmanager
def _as_json(start: Record) -> Iterator[None]:
    try:
        yield
    except json.JSONDecodeError as error:
        line = (start.line or 1) + error.doc.rstrip().count("\n", 0, error.pos)
        raise Record(start.path, line).error(f"not valid JSON: {error.msg}") from None
    except (ValueError, RecursionError) as error:
        raise start.error(f"not valid JSON: {error}") from None


def _record(path: Path, line: int, fields: Any) -> Record:
    if not isinstance(fields, dict):
        raise Record(path, line).error("not a JSON object")
    return Record(path, line, fields)


def read_documents(
    paths: str | os.PathLike[str] | Iterable[str | os.PathLike[str]], encoding: str | None = None
) -> Iterator[Document]:
    """A .json or .jsonl file has documents with `text` or `messages`. Any other file is one text."""
    for path in map(Path, [paths] if isinstance(paths, str | os.PathLike) else paths):
        empty, is_json = True, path.suffix.lower() in _JSON_SUFFIXES
        for document in map(_document, read_records(path, encoding)) if is_json else _text(path, encoding):
            if document.text or document.messages:
                empty = False
                yield document
        if empty:
            raise Error(f"{path} is empty")


def language_reference() -> str:
    """Python's own: prose that every installation has."""
    from pydoc_data.topics import topics

    return "\n".join(topics.values())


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


def _text(path: Path, encoding: str | None) -> Iterator[Document]:
    text = read_text(path, encoding)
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
