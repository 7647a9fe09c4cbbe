"""What the server is doing and has just done, for the log and the page. It keeps no text."""

import logging
import time
from collections import deque
from dataclasses import dataclass, field

from hysparse.server.events import Progress
from hysparse.server.json_text import Json
from hysparse.server.protocols.writer import progress_fields
from hysparse.server.service import Order

_KEPT = 100
_LOG_SECONDS = 5


def describe(progress: Progress) -> str:
    timings = progress.timings()
    spliced = f" ({progress.spliced_tokens} spliced)" if progress.spliced_tokens else ""
    return (
        f"{progress.prompt_tokens} prompt tokens, {progress.cached_tokens} cached{spliced}; "
        f"read {progress.computed_tokens} in {progress.prefill_seconds:.2f} s "
        f"({timings['prompt_per_second']:.0f} tokens/s); "
        f"wrote {progress.completion_tokens} in {progress.decode_seconds:.2f} s "
        f"({timings['predicted_per_second']:.1f} tokens/s)"
    )


@dataclass
class Entry:
    """Of one generation."""

    number: int
    tenant: str
    path: str
    client: str
    progress: Progress
    began: float = field(default_factory=time.time)
    state: str = "waiting"
    turn: int = 0  # in which it departs from the cache, from 1; 0 if turns cannot be told
    turns: int = 0
    logged: float = field(default_factory=time.monotonic)


class Activity:
    """Only the event loop uses it."""

    def __init__(self, end_of_turn: int | None) -> None:
        self._end_of_turn = end_of_turn
        self._entries: deque[Entry] = deque(maxlen=_KEPT)
        self._count = 0

    def begin(self, tenant: str, path: str, client: str, order: Order) -> Entry:
        self._count += 1
        self._entries.append(Entry(self._count, tenant, path, client[:40], Progress(len(order.prompt))))
        return self._entries[-1]

    def update(self, entry: Entry, order: Order, progress: Progress) -> None:
        if entry.state == "waiting" and order.rules and self._end_of_turn is not None:
            entry.turn = order.prompt[: progress.departure].count(self._end_of_turn) + 1
            entry.turns = entry.turn + order.prompt[progress.departure :].count(self._end_of_turn)
        entry.progress, entry.state = progress, "writing" if progress.completion_tokens else "reading"
        if entry.state == "reading" and progress.computed_tokens and time.monotonic() > entry.logged + _LOG_SECONDS:
            entry.logged = time.monotonic()
            total, rate = progress.prompt_tokens - progress.cached_tokens, progress.timings()["prompt_per_second"]
            logging.getLogger(__name__).info(
                "%s has read %d of %d new tokens (%.0f%%), at %.0f tokens/s",
                *(entry.path, progress.computed_tokens, total, 100 * progress.computed_tokens / total, rate),
            )

    def seen_by(self, tenant: str) -> list[Json]:
        """The newest first. The server's owner, whose tenant is empty, sees everybody's."""
        return [
            {name: getattr(entry, name) for name in ("number", "path", "client", "began", "state", "turn", "turns")}
            | {"departure": entry.progress.departure}
            | {"prompt_progress": progress_fields(entry.progress), "timings": entry.progress.timings()}
            for entry in reversed(self._entries)
            if tenant in ("", entry.tenant)
        ]
