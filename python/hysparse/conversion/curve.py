"""Quality on a few held-out rows, cheap enough to measure all through training."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from hysparse.conversion.loss import LOGIT_ROWS
from hysparse.conversion.material import ANSWER, CALL, TEXT, Rows
from hysparse.conversion.student import Student
from hysparse.conversion.teacher import Teacher


class Curve:
    def __init__(self, teacher: Teacher, rows: Rows, haystacks: Tensor) -> None:
        """The student is measured again `in_context`: after the haystacks."""
        self._teacher, self._rows, self._haystacks = teacher, rows, haystacks
        self._taught = self._guesses(teacher)

    def of_teacher(self) -> dict[str, Any]:
        return self._summary(*self._taught)

    def of_student(self, student: Student) -> dict[str, Any]:
        context = student.context(self._haystacks)
        in_context = self._summary(*self._guesses(lambda ids: student(ids, context)))
        return self._summary(*self._guesses(student)) | {"in_context": in_context}

    @torch.no_grad()
    def attention_errors(self, student: Student) -> list[float]:
        """Of each layer, given the teacher's input: the squared error, as a share of its output's variance."""
        errors = torch.zeros(len(student.layers), device=self._teacher.device)
        for ids in self._rows.ids.split(1):
            state, source, angles = self._teacher.embed(ids), student.source(ids), self._teacher.angles(ids.shape[1])
            for index, attention in enumerate(student.layers):
                inputs = attention.layer.norm(state)
                wanted = attention.layer.attend(inputs, angles)
                error = (attention(inputs, source, angles) - wanted).float().square().mean()
                errors[index] += error / wanted[0].float().var(0).mean().clamp(min=1e-20)
                state = attention.layer.finish(state, wanted)
        return [round(error / len(self._rows.ids), 4) for error in errors.tolist()]

    @torch.no_grad()
    def _guesses(self, model: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
        """[rows, length - 1]: the loss of each next token, and the first choice for it."""
        losses, choices = [], []
        for ids in self._rows.ids:
            states = model(ids[None])[0, :-1]
            for part, following in zip(states.split(LOGIT_ROWS), ids[1:].split(LOGIT_ROWS), strict=True):
                logits = self._teacher.logits(part).float()
                losses.append(functional.cross_entropy(logits, following, reduction="none"))
                choices.append(logits.argmax(-1))
        count = len(self._rows.ids)
        return torch.cat(losses).view(count, -1), torch.cat(choices).view(count, -1)

    def _summary(self, losses: Tensor, choices: Tensor) -> dict[str, Any]:
        ids, kinds = (each[:, 1:] for each in self._rows)
        in_chats = (kinds != TEXT) & (kinds != ANSWER).all(1, keepdim=True)
        agreeing = 100.0 * (choices == self._taught[1])
        values = {
            "perplexity": losses[(kinds == TEXT).all(1)].mean().exp(),
            "agreement": agreeing[in_chats].mean(),
            "first_tokens": agreeing[in_chats & (self._rows.kinds[:, :-1] == TEXT)].mean(),
            "answers": _word_for_word(kinds == ANSWER, choices == ids),
            "calls": _word_for_word(kinds == CALL, choices == ids),
        }
        return {name: value.item() if value.isfinite() else None for name, value in values.items()}


def _word_for_word(within: Tensor, right: Tensor) -> Tensor:
    """The percentage of runs of tokens `within` in which all are `right`."""
    runs = (~within).flatten().cumsum(0).view_as(within)  # the same for all tokens of one
    wrong, count = (len(runs[each].unique()) for each in (within & ~right, within))
    return 100 - 100 * torch.tensor(wrong) / count
