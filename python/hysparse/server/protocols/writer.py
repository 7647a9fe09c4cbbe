"""What a protocol must do to turn events into a reply."""

import json
import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterator

from hysparse.server.errors import ApiError
from hysparse.server.events import Event
from hysparse.server.json_text import Json


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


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
