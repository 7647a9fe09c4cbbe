"""What each kind of stage minimises. Each takes one row, adds to the gradients, and gives its loss."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from hysparse.conversion.material import ANSWER, REPLY
from hysparse.conversion.student import Student

LOGIT_ROWS = 1024  # at a time, since a row of logits is many times a row of states


def token_weights(kinds: Tensor, answer_weight: float) -> Tensor:
    """For the guess after each token. The whole row has 1, and its answers and its replies more."""
    guessing = [functional.pad(kinds[1:] == kind, (0, 1)) for kind in (ANSWER, REPLY)]
    return 1 / len(kinds) + answer_weight * sum(each / each.sum().clamp(min=1) for each in guessing)


def attention_errors(student: Student, ids: Tensor) -> Iterator[Tensor]:
    """Of each layer, given the teacher's input: each token's squared error, as a share of the output's variance."""
    teacher = student.teacher
    with torch.no_grad():
        state, source, angles = teacher.embed(ids[None]), student.source(ids[None]), teacher.angles(len(ids))
    for attention in student.layers:
        inputs = attention.layer.norm(state)
        wanted = attention.layer.attend(inputs, angles)
        errors = (attention(inputs, source, angles) - wanted)[0].float().square().mean(-1)
        state = attention.layer.finish(state, wanted)
        yield errors / wanted[0].float().var(0).mean().clamp(min=1e-20)


def match_attention(student: Student, ids: Tensor, weights: Tensor) -> Tensor:
    total = torch.zeros((), device=ids.device)
    for errors in attention_errors(student, ids):
        loss = (errors * weights).sum() / len(student.layers)
        loss.backward()
        total += loss.detach()
    return total


def match_tokens(
    student: Student, ids: Tensor, kinds: Tensor, weights: Tensor, context: Tensor | None, *, recompute: bool
) -> Tensor:
    """The divergence from the teacher's probabilities or, for a planted answer, from the truth.

    Only the student sees the context. It has nothing to do with the row, so it should change nothing.
    """
    teacher, following, known = student.teacher, ids.roll(-1)[:, None], (kinds.roll(-1) == ANSWER)[:, None]
    taught, states = teacher(ids[None])[0], student(ids[None], context, recompute=recompute)[0]
    cut, total = states.detach().requires_grad_(), torch.zeros((), device=ids.device)
    for first in range(0, len(ids), LOGIT_ROWS):
        rows = slice(first, first + LOGIT_ROWS)
        logits = teacher.logits(taught[rows]).scatter_add_(1, following[rows], known[rows].to(taught) * 1e4)
        wanted = logits.softmax(-1, torch.float32)
        own = teacher.logits(cut[rows]).log_softmax(-1, torch.float32)
        loss = -(((wanted * own).sum(-1) + torch.special.entr(wanted).sum(-1)) * weights[rows]).sum()
        loss.backward()
        total += loss.detach()
    states.backward(cut.grad)
    return total
