"""Training dense FFNs to be skipped or narrowed, and sparse gradients."""

from collections.abc import Iterable
from pathlib import Path

import torch
import yaml
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn import functional

from hysparse.error import Error
from hysparse.training.config import HySparseConfig
from hysparse.training.feed_forward import Dense
from hysparse.training.processes import local, whole
from hysparse.training.recipe import Channels, Predictor, Skipping

_SETTLED = 0.6  # the share of the steps after which the masks are as they will be in the engine


class Mask(nn.Module):
    """Gives a factor for each neuron of an FFN, and leaves a penalty to add to the loss."""

    def __init__(self, progress: Tensor) -> None:
        super().__init__()
        self.progress = progress
        self.penalty: Tensor | None = None

    def unsettled(self) -> Tensor:
        return (1 - self.progress / _SETTLED).clamp(min=0)


class ImportancePredictor(Mask):
    """Scores neurons as the engine's policies do. The threshold hardens as training goes on."""

    def __init__(self, ffn: Dense, settings: Predictor, progress: Tensor) -> None:
        super().__init__(progress)
        self.settings, rank = settings, settings.rank
        left, sizes, right = torch.linalg.svd(ffn.gate_proj.weight.detach(), full_matrices=False)
        self.first = nn.Parameter((sizes[:rank, None].sqrt() * right[:rank]).contiguous())
        self.second = nn.Parameter((left[:, :rank] * sizes[:rank].sqrt()).contiguous())

    def forward(self, inputs: Tensor) -> Tensor:
        scores = functional.silu(functional.linear(functional.linear(inputs, self.first), self.second)).abs()
        relative = functional.rms_norm(scores.float(), scores.shape[-1:], eps=1e-12)
        mask = torch.sigmoid((relative - self.settings.threshold) / (0.03 + 0.2 * self.unsettled()))
        self.penalty = self.settings.l1 * mask.mean()
        return mask.to(scores.dtype)


class ChannelMask(Mask):
    """A learned factor for each neuron. Ever more of the smallest are cut, and the penalty then keeps them small."""

    def __init__(self, ffn: Dense, settings: Channels, progress: Tensor) -> None:
        super().__init__(progress)
        self.settings = settings
        self.factors = nn.Parameter(torch.ones(ffn.up_proj.out_features))

    def forward(self, inputs: Tensor) -> Tensor:
        width = len(self.factors)
        kept = _narrowed(width, self.settings)
        cut = _by_size(self.factors).argsort() >= kept + ((width - kept) * self.unsettled() ** 3).round()
        self.penalty = self.settings.l1 * self.factors.abs().mean()
        return self.factors.masked_fill(cut, 0).to(inputs.dtype)


def _by_size(factors: Tensor) -> Tensor:
    return factors.detach().abs().argsort(descending=True, stable=True)


def _narrowed(width: int, settings: Channels) -> int:
    return min(max(round(width * settings.keep / 16), 1) * 16, width)


def add_masks(layers: nn.ModuleList, settings: Skipping, progress: Tensor) -> list[Mask]:
    if not settings.predictor and not settings.channels:
        return []
    ffns = [module for module in layers.modules() if isinstance(module, Dense)]
    if not ffns:
        raise Error("skipping needs dense FFNs or shared experts, and this model has neither")
    for ffn in ffns:
        if settings.predictor:
            ffn.mask = ImportancePredictor(ffn, settings.predictor, progress)
        elif settings.channels:
            ffn.mask = ChannelMask(ffn, settings.channels, progress)
    return [module for module in layers.modules() if isinstance(module, Mask)]


def take_penalty(masks: list[Mask]) -> Tensor:
    penalty = torch.stack([mask.penalty for mask in masks]).mean()
    for mask in masks:
        mask.penalty = None
    return penalty


def sparsify_gradients(weights: Iterable[Tensor], step: Tensor) -> None:
    for weight in weights:
        if weight.ndim > 1:
            deviation = whole(weight.grad).std()
            gradient = local(weight.grad)
            kept = gradient.abs() > (deviation * step.log1p()).clamp(min=1e-5)
            gradient *= kept * (1 + 0.3 * deviation).clamp(1, 2.5)


def export(tensors: dict[str, Tensor], config: HySparseConfig, settings: Skipping, folder: Path) -> None:
    """Takes the masks out of `tensors`: predictors become a policy, and channel masks narrow the FFNs."""
    ffns = sorted({name.partition(".mask.")[0] for name in tensors if ".mask." in name})
    if settings.predictor:
        predictors = {
            f"layers.{ffn.split('.')[2]}.{part}": tensors.pop(f"{ffn}.mask.{part}")
            for ffn in ffns
            for part in ("first", "second")
        }
        save_file(predictors | {"version": torch.ones(1)}, folder / "predictor.safetensors")
        skipping = {"activation_threshold": settings.predictor.threshold, "predictor": "predictor.safetensors"}
        policy = {"version": 1, "ffn": skipping | {"max_neuron_skip_ratio": 1.0, "prefill": True}}
        (folder / "policy.yaml").write_text(yaml.safe_dump(policy, sort_keys=False))
    if settings.channels:
        for ffn in ffns:
            factors = tensors.pop(f"{ffn}.mask.factors")
            kept = _by_size(factors)[: _narrowed(len(factors), settings.channels)]
            for name in (f"{ffn}.gate_proj.weight", f"{ffn}.up_proj.weight"):
                tensors[name] = tensors[name][kept]
            tensors[f"{ffn}.down_proj.weight"] = (tensors[f"{ffn}.down_proj.weight"] * factors)[:, kept]
            setattr(
                config, "intermediate_size" if ffn.endswith("mlp") else "shared_expert_intermediate_size", len(kept)
            )
