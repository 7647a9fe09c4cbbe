"""What each kind of stage minimises. Each takes one row, adds to the gradients, and gives its loss."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from hysparse.conversion.material import ANSWER
from hysparse.conversion.student import Student

LOGIT_ROWS = 1024  # at a time, since a row of logits is many times a row of states


def attention_errors(student: Student, ids: Tensor) -> Iterator[Tensor]:
    """Of each layer, given the teacher's input: each token's squared error, as a share of the output's variance."""
    teacher = student.teacher
    with torch.no_grad(), teacher.autocast():
        state, source, angles = teacher.embed(ids[None]), student.source(ids[None]), teacher.angles(len(ids))
    for attention in student.layers:
        with teacher.autocast():
            inputs = attention.layer.norm(state)
            wanted = attention.layer.attend(inputs, angles)
            errors = (attention(inputs, source, angles)[0].float() - wanted[0]).square().mean(-1)
            state = attention.layer.finish(state, wanted)
        yield errors / wanted[0].float().var(0).mean().clamp(min=1e-20)


def match_attention(student: Student, ids: Tensor, kinds: Tensor, answer_weight: float) -> Tensor:
    weights = 1 / len(ids) + answer_weight * _answer_shares(kinds)
    total = torch.zeros((), device=ids.device)
    for errors in attention_errors(student, ids):
        loss = (errors * weights).sum() / len(student.layers)
        loss.backward()
        total += loss.detach()
    return total


def match_tokens(student: Student, ids: Tensor, kinds: Tensor, answer_weight: float, *, recompute: bool) -> Tensor:
    """The divergence from the teacher's probabilities. A planted answer is known, so there the truth counts too."""
    teacher, shares = student.teacher, answer_weight * _answer_shares(kinds)
    with teacher.autocast():
        taught, states = teacher(ids[None])[0], student(ids[None], recompute=recompute)[0]
    cut, total = states.detach().requires_grad_(), torch.zeros((), device=ids.device)
    for first in range(0, len(ids), LOGIT_ROWS):
        rows = slice(first, first + LOGIT_ROWS)
        with teacher.autocast():
            own, wanted = (teacher.logits(each[rows]).log_softmax(-1) for each in (cut, taught))
        loss = functional.kl_div(own, wanted, reduction="sum", log_target=True) / len(ids)
        loss = loss + (functional.nll_loss(own, ids.roll(-1)[rows], reduction="none") * shares[rows]).sum()
        loss.backward()
        total += loss.detach()
    states.backward(cut.grad)
    return total


def _answer_shares(kinds: Tensor) -> Tensor:
    """Equal for the rows that guess a token of an answer."""
    asking = functional.pad(kinds[1:] == ANSWER, (0, 1))
    return asking / asking.sum().clamp(min=1)
