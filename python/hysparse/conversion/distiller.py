"""One process's share of training a student, a step at a time. Each process has all the weights."""

import random
from typing import Any

from hysparse.conversion.loss import add_gradients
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
        self._optimizers = make_optimizers(student)
        weights = list(student.parameters())
        sizes = [weight.numel() for weight in weights]
        self._gradients = weights[0].new_zeros(sum(sizes))  # as one tensor, they take few launches
        for weight, gradient in zip(weights, self._gradients.split(sizes), strict=True):
            weight.grad = gradient.view_as(weight)

    @property
    def tokens(self) -> int:
        return self._settings.tokens_in(self.steps_done)

    @property
    def finished(self) -> bool:
        return self.steps_done == self._settings.steps

    def step(self) -> float:
        """Gives the loss. The rows follow from the seed and the step alone, so a resumed run sees the same."""
        settings, student, gradients = self._settings, self._student, self._gradients.zero_()
        rng = random.Random(f"{settings.seed} step {self.steps_done}")
        rows = self._material.rows(rng, self.steps_done * settings.batch, settings.batch, settings.length)
        earlier = round(settings.context_rows ** (rng.random() ** 2)) - 1  # mostly few, since they are dear
        context = student.context(self._material.haystacks(rng, earlier, settings.length))
        loss = gradients.new_zeros(())
        for ids, kinds in list(zip(*rows, strict=True))[processes.rank() :: processes.count()]:
            loss += add_gradients(student, ids, kinds, context, settings)
        processes.total(gradients).div_(settings.batch)
        gradients /= (gradients.norm() / _SCHEDULE.clip).clamp(min=1)
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                group["lr"] = group["size"] * settings.lr * schedule(_SCHEDULE, self.steps_done, settings.steps)
            optimizer.step()
        self.steps_done += 1
        return processes.total(loss).item() / settings.batch

    def state(self) -> dict[str, Any]:
        return {"optimizers": [each.state_dict() for each in self._optimizers], "steps_done": self.steps_done}

    def restore(self, state: dict[str, Any]) -> None:
        for optimizer, saved in zip(self._optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(saved)
        self.steps_done = state["steps_done"]
