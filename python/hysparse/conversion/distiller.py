"""One process's share of training a student, a step at a time. Each process has all the weights."""

import random
from typing import Any

import torch

from hysparse.conversion import losses
from hysparse.conversion.material import Material
from hysparse.conversion.rates import make_optimizers
from hysparse.conversion.settings import Conversion
from hysparse.conversion.student import Student
from hysparse.training import processes
from hysparse.training.optimizer import schedule
from hysparse.training.recipe import Optimizer

_SCHEDULE = Optimizer(warmup=0.04, decay=0.8)


class Distiller:
    def __init__(self, student: Student, material: Material, settings: Conversion) -> None:
        self.steps_done = 0
        self._student, self._material, self._settings = student, material, settings
        self._steps = [(stage, place) for stage in settings.stages for place in range(stage.steps)]
        self._optimizers = make_optimizers(student)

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
        # Most steps have little context, which is dear.
        earlier = round((max(stage.context, stage.length) / stage.length) ** (rng.random() ** 2)) - 1
        context = student.context(self._material.haystacks(rng, earlier, stage.length))
        weights, loss = list(student.parameters()), torch.zeros((), device=student.teacher.device)
        gradients = loss.new_zeros(sum(weight.numel() for weight in weights))  # one tensor takes few launches
        for weight, gradient in zip(weights, gradients.split([each.numel() for each in weights]), strict=True):
            weight.grad = gradient.view_as(weight)
        for ids, kinds in list(zip(*rows, strict=True))[processes.rank() :: processes.count()]:
            shares = losses.token_weights(kinds, settings.answer_weight)
            if stage.goal == "attention":
                loss += losses.match_attention(student, ids, shares)
            else:
                loss += losses.match_tokens(student, ids, kinds, shares, context, recompute=settings.recompute)
        processes.total(gradients).div_(stage.batch)
        gradients /= (gradients.norm() / _SCHEDULE.clip).clamp(min=1)
        for optimizer in self._optimizers:
            if place == 0:  # another loss has gradients of another size
                optimizer.state.clear()
            for group in optimizer.param_groups:
                group["lr"] = group["size"] * stage.lr * schedule(_SCHEDULE, place, stage.steps)
            optimizer.step()
        self.steps_done += 1
        return processes.total(loss).item() / stage.batch

    def state(self) -> dict[str, Any]:
        return {"optimizers": [each.state_dict() for each in self._optimizers], "steps_done": self.steps_done}

    def restore(self, state: dict[str, Any]) -> None:
        for optimizer, saved in zip(self._optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(saved)
        self.steps_done = state["steps_done"]
