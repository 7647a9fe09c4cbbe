"""A conversion's settings. docs/conversion.md explains each."""

import math
from dataclasses import dataclass
from typing import Annotated, Literal

from hysparse.training.recipe import Amount, Count, Whole

Length = Annotated[int, 64, math.inf]

FREE_TO_CHANGE = ("output", "encoding", "device", "recompute", "log_every", "save_every")


@dataclass(frozen=True)
class Shape:
    """What is None is chosen from the teacher."""

    sliding_window: Count = 512
    source_layer: Whole | None = None
    global_layers: list[Whole] | None = None
    rank: Count = 16


@dataclass(frozen=True)
class Conversion:
    teacher: str
    output: str
    data: list[str]
    held_out: list[str]
    steps: Whole
    length: Length
    batch: Count
    revision: str | None = None
    encoding: str = ""
    model: Shape = Shape()
    lr: Amount = 5e-3
    context_rows: Count = 32
    start_rows: Count = 32
    conversations: Whole = 512
    reply_tokens: Count = 384
    answer_weight: Amount = 0.3
    curve_rows: Whole = 16
    seed: Annotated[int, 0, 2**32] = 0
    device: Literal["auto", "cpu", "cuda"] = "auto"
    recompute: bool = False
    log_every: Count = 10
    save_every: Count = 100

    def tokens_in(self, steps: int) -> int:
        return steps * self.batch * self.length
