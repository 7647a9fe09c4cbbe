"""A conversion's settings. docs/conversion.md explains each."""

import math
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from hysparse.error import Error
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
class Stage:
    goal: Literal["attention", "tokens"]  # match each layer's attention, or the next token's probabilities
    steps: Whole
    length: Length
    batch: Count
    lr: Amount
    context: Whole = 0  # the most tokens that global layers see, with unrelated text before the row

    def __post_init__(self) -> None:
        if self.goal == "attention" and self.context:
            raise Error("only a stage with the goal of tokens takes a context")


@dataclass(frozen=True)
class Conversion:
    teacher: str
    output: str
    data: list[str]
    held_out: list[str]
    stages: list[Stage]
    revision: str | None = None
    encoding: str = ""
    model: Shape = Shape()
    start_rows: Count = 32
    conversations: Whole = 2048
    reply_tokens: Count = 384
    answer_weight: Amount = 0.3
    curve_rows: Whole = 12
    seed: Annotated[int, 0, 2**32] = 0
    device: Literal["auto", "cpu", "cuda"] = "auto"
    recompute: bool = False
    log_every: Count = 10
    save_every: Count = 100

    def __post_init__(self) -> None:
        if not self.stages:
            raise Error("a conversion needs at least one stage")

    @property
    def length(self) -> int:
        """Of the rows that the start is fitted on, and the curve measured on."""
        return self.stages[0].length

    @property
    def tokens(self) -> int:
        return sum(stage.steps * stage.batch * stage.length for stage in self.stages)


def default_stages(steps: int, length: int, batch: int) -> list[dict[str, Any]]:
    return [{"goal": "tokens", "steps": steps, "length": length, "batch": batch, "lr": 5e-3, "context": 32 * length}]
