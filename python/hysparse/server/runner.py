"""What the server needs of whatever runs its orders: an engine of its own, or a cluster."""

from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import Protocol

from hysparse.server.events import Event
from hysparse.server.readings import Readings
from hysparse.server.service import Order
from hysparse.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Facts:
    """Of one engine."""

    model_name: str
    device: str
    reuse: str
    max_prompt: int
    cache_capacity: int


class Runner(Protocol):
    tokenizer: Tokenizer
    facts: Facts

    def run(self, order: Order, streamed: bool) -> AsyncGenerator[list[Event], None]:
        """First an empty list, once the order is accepted. Then its events.

        Unless `streamed`, all but progress come at once. Closing the generator cancels the work.
        """

    def readings(self) -> Readings:
        """It may block."""

    def notes(self) -> list[str]:
        """Lines for the greeting."""
