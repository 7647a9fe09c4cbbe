"""What training minimises: the divergence from the teacher's probabilities or, for an answer or a call, the truth."""

import torch
from torch import Tensor
from torch.nn import functional

from hysparse.conversion.material import ANSWER, CALL, REPLY
from hysparse.conversion.settings import Conversion
from hysparse.conversion.student import Student

LOGIT_ROWS = 1024  # at a time, since a row of logits is many times a row of states
_CERTAIN = 1e4  # added to the logit of a token that is known to be right
_CALL_SHARE = 1 / 48  # about what the first token of a reply gets, so that calling and not calling count alike


def token_weights(kinds: Tensor, answer_weight: float) -> Tensor:
    """For the guess after each token. The whole row has 1, and its answers and its replies each have more.

    The nth token of either counts 1/n: the first decides which fact is copied or how a request is met, and the rest
    follow from it. In a call, the names to look up come later, so its tokens count alike.
    """
    places = torch.arange(len(kinds), device=kinds.device)
    weights = 1 / len(kinds) + answer_weight * _CALL_SHARE * functional.pad((kinds == CALL)[1:], (0, 1))
    for kind in ANSWER, REPLY:
        within = kinds == kind
        nth = places - places.masked_fill(within, -1).cummax(0).values
        shares = functional.pad((within / nth.clamp(min=1))[1:], (0, 1))
        weights += answer_weight * shares / shares.sum().clamp(min=1)
    return weights


def add_gradients(student: Student, ids: Tensor, kinds: Tensor, context: Tensor | None, settings: Conversion) -> Tensor:
    """Gives the row's loss. Only the student sees the context, which is unrelated and so should change nothing."""
    teacher, weights = student.teacher, token_weights(kinds, settings.answer_weight)
    taught, states = teacher(ids[None])[0], student(ids[None], context, recompute=settings.recompute)[0]
    following, known = ids.roll(-1)[:, None], (kinds.roll(-1) >= ANSWER)[:, None].to(taught)
    cut, total = states.detach().requires_grad_(), weights.new_zeros(())
    for first in range(0, len(ids), LOGIT_ROWS):
        rows = slice(first, first + LOGIT_ROWS)
        logits = teacher.logits(taught[rows]).scatter_add_(1, following[rows], _CERTAIN * known[rows])
        wanted, own = logits.softmax(-1, torch.float32), teacher.logits(cut[rows]).log_softmax(-1, torch.float32)
        loss = -(((wanted * own).sum(-1) + torch.special.entr(wanted).sum(-1)) * weights[rows]).sum()
        loss.backward()
        total += loss.detach()
    states.backward(cut.grad)
    return total
