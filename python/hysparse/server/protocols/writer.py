"""What a protocol must do to turn events into a reply."""

import json
import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterator

from hysparse.server import json_text
from hysparse.server.conversation import ToolCall
from hysparse.server.errors import ApiError
from hysparse.server.events import CallDraft, Event, Progress
from hysparse.server.json_text import Json


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def progress_fields(progress: Progress) -> Json:
    """llama.cpp's, and which ranges were reused."""
    return {
        "total": progress.prompt_tokens,
        "cache": progress.cached_tokens,
        "processed": progress.cached_tokens + progress.computed_tokens,
        "time_ms": round(1000 * progress.prefill_seconds),
        "position": progress.position,
        "reused": progress.reused,
    }


class OpenCall:
    """Turns a call's drafts, and then the call, into the pieces of its arguments."""

    def __init__(self) -> None:
        self._sent: CallDraft | None = None

    def add(self, event: CallDraft | ToolCall) -> tuple[bool, str]:
        """Whether it begins a call, and the new text. A call that its drafts do not lead to begins anew."""
        sent, whole = self._sent, isinstance(event, ToolCall)
        text = json_text.dumps(event.arguments) if isinstance(event, ToolCall) else event.arguments
        goes_on = sent is not None and sent.name == event.name and text.startswith(sent.arguments)
        if sent and not goes_on and not whole:
            return False, ""
        self._sent = None if whole else CallDraft(event.name, text)
        return not goes_on, text[len(sent.arguments) :] if sent and goes_on else text

    def abandon(self) -> None:
        self._sent = None


class Writer(ABC):
    """Yields a stream's messages and builds the whole reply from the same events, so the two cannot differ.

    A message may share state with the reply: it must be serialised before the next is asked for.
    """

    trailer = ""  # ends a stream

    def open(self) -> Iterator[Json]:
        yield from ()

    @abstractmethod
    def write(self, choice: int, event: Event) -> Iterator[Json]: ...

    def close(self) -> Iterator[Json]:
        yield from ()

    @abstractmethod
    def heartbeat(self) -> Iterator[Json]:
        """Tells the client that a silent stream is alive."""

    @abstractmethod
    def fail(self, error: ApiError) -> Iterator[Json]:
        """Ends a stream whose status line has gone."""

    @abstractmethod
    def reply(self) -> Json: ...

    def frame(self, message: Json) -> str:
        """The message as a server-sent event. In ASCII, since some clients break lines at U+2028 too."""
        name = f"event: {message['type']}\n" if "type" in message else ""
        return f"{name}data: {json.dumps(message)}\n\n"
