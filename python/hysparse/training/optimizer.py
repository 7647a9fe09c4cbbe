"""Muon for the layers' matrices, AdamW for the rest, and the warmup-stable-decay schedule."""

from collections import defaultdict

import torch
from torch import Tensor, nn

from hysparse.training.processes import local, placed, whole
from hysparse.training.recipe import Optimizer

_NOT_FOR_MUON = ("embed_tokens", "lm_head", "_mix.", "mlp.gate.", "self_attn.gate_proj", "window_gate_proj")


def schedule(settings: Optimizer, step: int, steps: int) -> float:
    """The share of the peak learning rate."""
    return min(1, (step + 1) / max(settings.warmup * steps, 1), (steps - step) / max(settings.decay * steps, 1))


def orthogonalise(matrices: Tensor) -> Tensor:
    """Brings the singular values of each matrix near one, by Newton-Schulz steps with Keller Jordan's coefficients."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT).mT
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    x = x.bfloat16() if x.is_cuda else x
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.7750, alpha=2.0315), x, beta=3.4445)
    return x


class Muon(torch.optim.Optimizer):
    """Unlike PyTorch's, it takes stacks of experts and sharded weights, and treats matrices of one shape together."""

    @torch.no_grad()
    def step(self) -> None:
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for weight in group["params"]:
                by_shape[weight.shape].append(weight)
            for weights in by_shape.values():
                self._update(weights, group["lr"], group["momentum"], group["weight_decay"])

    def _update(self, weights: list[Tensor], lr: Tensor, momentum: float, weight_decay: float) -> None:
        for weight in weights:
            if not self.state[weight]:
                self.state[weight]["average"] = torch.zeros_like(weight)
        gradients, averages = [weight.grad for weight in weights], [self.state[weight]["average"] for weight in weights]
        torch._foreach_lerp_(averages, gradients, 1 - momentum)
        ahead = torch.stack([whole(each) for each in torch._foreach_lerp(gradients, averages, momentum)])
        size = 0.2 * max(ahead.shape[-2:]) ** 0.5  # that of AdamW's updates, so that one rate serves both
        updates = orthogonalise(ahead.flatten(0, -3)).reshape(ahead.shape).float().contiguous() * (lr * size)
        shards = [local(weight) for weight in weights]
        if weight_decay:
            torch._foreach_mul_(shards, 1 - lr * weight_decay)
        torch._foreach_sub_(shards, [local(placed(*pair)) for pair in zip(updates, weights, strict=True)])


class Optimizers:
    """The rates are tensors on the device, so that a recorded CUDA graph follows the schedule."""

    def __init__(self, model: nn.Module, settings: Optimizer, device: torch.device) -> None:
        self.settings = settings
        self.weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        matrices, others = list[Tensor](), list[Tensor]()
        for name, weight in self.weights.items():
            for_muon = weight.ndim > 1 and not any(part in name for part in _NOT_FOR_MUON)
            (matrices if for_muon else others).append(weight)
        self.parts: list[tuple[torch.optim.Optimizer, float]] = []
        if matrices:
            defaults = {"momentum": settings.momentum, "weight_decay": settings.weight_decay}
            self.parts.append((Muon(matrices, defaults | {"lr": torch.zeros((), device=device)}), settings.lr))
        if others:
            lr, on_gpu = torch.zeros((), device=device), device.type == "cuda"
            adam = torch.optim.AdamW(others, lr, (0.9, 0.95), weight_decay=0, fused=on_gpu, capturable=on_gpu)
            self.parts.append((adam, settings.adam_lr))

    def set_rates(self, step: int, steps: int) -> None:
        for optimizer, peak in self.parts:
            optimizer.param_groups[0]["lr"].fill_(peak * schedule(self.settings, step, steps))

    def step(self) -> None:
        if self.settings.clip:
            nn.utils.clip_grad_norm_(self.weights.values(), self.settings.clip)
        for optimizer, _ in self.parts:
            optimizer.step()
            optimizer.zero_grad()

    def state(self) -> list[list[dict[str, Tensor]]]:
        """Whole tensors, so that another number of processes can resume."""
        return [
            [{key: whole(value).cpu() for key, value in optimizer.state[weight].items()} for weight in group["params"]]
            for optimizer, _ in self.parts
            for group in optimizer.param_groups
        ]

    def restore(self, states: list[list[dict[str, Tensor]]]) -> None:
        for (optimizer, _), saved in zip(self.parts, states, strict=True):
            for weight, state in zip(optimizer.param_groups[0]["params"], saved, strict=True):
                optimizer.state[weight] = {
                    key: placed(value, weight) if value.ndim else value.to(weight.device)
                    for key, value in state.items()
                }
