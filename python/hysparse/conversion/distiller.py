"""One process's share of training a student, a step at a time. Each process has all the weights."""

import random
from typing import Any

import torch
from torch import nn

from hysparse.conversion import losses
from hysparse.conversion.material import Material
from hysparse.conversion.rates import make_optimizer
from hysparse.conversion.settings import Conversion
from hysparse.conversion.student import Student
from hysparse.training import processes
from hysparse.training.optimizer import schedule
from hysparse.training.recipe import Optimizer


class Distiller:
    def __init__(self, student: Student, material: Material, settings: Conversion) -> None:
        self.steps_done = 0
        self._student, self._material, self._settings = student, material, settings
        self._steps = [(stage, place) for stage in settings.stages for place in range(stage.steps)]
        self._optimizer = make_optimizer(student)

    @property
    def tokens(self) -> int:
        return sum(stage.batch * stage.length for stage, _ in self._steps[: self.steps_done])

    @property
    def finished(self) -> bool:
        return self.steps_done == len(self._steps)

    @property
    def ended_stage(self) -> bool:
        return self.finished or self._steps[self.steps_done][1] == 0

    def step(self) -> float:
        """Gives the loss. The rows follow from the seed and the step alone, so a resumed run sees the same."""
        (stage, place), settings, student = self._steps[self.steps_done], self._settings, self._student
        rng = random.Random(f"{settings.seed} step {self.steps_done}")
        rows_done = sum(each.batch for each, _ in self._steps[: self.steps_done])
        rows = self._material.rows(rng, rows_done, stage.batch, stage.length)
        if place == 0:  # another loss has gradients of another size
            self._optimizer.state.clear()
        weights, loss = list(student.parameters()), torch.zeros((), device=student.teacher.device)
        for weight in weights:
            weight.grad = torch.zeros_like(weight)
        for ids, kinds in list(zip(*rows, strict=True))[processes.rank() :: processes.count()]:
            if stage.goal == "attention":
                loss += losses.match_attention(student, ids, kinds, settings.answer_weight)
            else:
                recompute = settings.recompute or stage.length > settings.length
                loss += losses.match_tokens(student, ids, kinds, settings.answer_weight, recompute=recompute)
        for weight in weights:
            processes.total(weight.grad).div_(stage.batch)
        nn.utils.clip_grad_norm_(weights, Optimizer.clip)
        for group in self._optimizer.param_groups:
            group["lr"] = group["size"] * stage.lr * schedule(Optimizer(), place, stage.steps)
        self._optimizer.step()
        self.steps_done += 1
        return processes.total(loss).item() / stage.batch

    def state(self) -> dict[str, Any]:
        return {"optimizer": self._optimizer.state_dict(), "steps_done": self.steps_done}

    def restore(self, state: dict[str, Any]) -> None:
        self._optimizer.load_state_dict(state["optimizer"])
        self.steps_done = state["steps_done"]
