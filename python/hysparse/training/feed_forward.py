"""Dense and routed SwiGLU layers. Nothing here waits for the device."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from hysparse.training.config import HySparseConfig


class Dense(nn.Module):
    def __init__(self, hidden: int, width: int) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(hidden, width, bias=False)
        self.up_proj = nn.Linear(hidden, width, bias=False)
        self.down_proj = nn.Linear(width, hidden, bias=False)
        self.mask: nn.Module | None = None  # while training for skipping

    def forward(self, inputs: Tensor) -> Tensor:
        neurons = functional.silu(self.gate_proj(inputs)) * self.up_proj(inputs)
        return self.down_proj(neurons if self.mask is None else neurons * self.mask(inputs))


class Router(nn.Module):
    e_score_correction_bias: Tensor
    load: Tensor  # tokens sent to each expert since the last `balance`

    def __init__(self, config: HySparseConfig) -> None:
        super().__init__()
        self.chosen = config.num_experts_per_tok
        self.weight = nn.Parameter(torch.empty(config.num_experts, config.hidden_size))
        self.register_buffer("e_score_correction_bias", torch.zeros(config.num_experts))
        self.register_buffer("load", torch.zeros(config.num_experts, dtype=torch.long), persistent=False)

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's experts, and [rows, experts] weights that are zero for the others."""
        wide = torch.promote_types(inputs.dtype, torch.float32)
        with torch.autocast(inputs.device.type, enabled=False):
            scores = functional.linear(inputs.to(wide), self.weight.to(wide)).sigmoid()
        experts = (scores.detach() + self.e_score_correction_bias).topk(self.chosen, sorted=False).indices
        taken = torch.zeros_like(scores, dtype=torch.bool).scatter_(1, experts, True)
        if self.training:
            self.load += taken.sum(0)
        scores = scores * taken
        return experts, scores / scores.sum(-1, keepdim=True).clamp(min=1e-20)

    def balance(self, rate: float) -> None:
        """Favours the experts that got fewer tokens than the mean (Wang et al., arXiv 2408.15664)."""
        if torch.distributed.is_initialized():
            torch.distributed.all_reduce(self.load)
        self.e_score_correction_bias += rate * (self.load.sum() - self.load * len(self.load)).sign()
        self.load.zero_()


class Experts(nn.Module):
    _WORTH_SORTING = 4  # up to this many experts for each chosen one, running them all is faster

    def __init__(self, config: HySparseConfig) -> None:
        super().__init__()
        count, hidden, width = config.num_experts, config.hidden_size, config.moe_intermediate_size
        self.gate_up_proj = nn.Parameter(torch.empty(count, 2 * width, hidden))
        self.down_proj = nn.Parameter(torch.empty(count, hidden, width))

    def forward(self, inputs: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
        count, hidden, width = self.down_proj.shape
        if count > self._WORTH_SORTING * experts.shape[1] and hidden % 8 == width % 8 == 0 and inputs.itemsize <= 4:
            return self._sorted(inputs, experts, weights)
        gate, up = functional.linear(inputs, self.gate_up_proj.flatten(0, 1)).view(-1, count, 2, width).unbind(2)
        neurons = functional.silu(gate) * up * weights[..., None].to(up.dtype)
        return neurons.flatten(1) @ self.down_proj.mT.flatten(0, 1)

    def _sorted(self, inputs: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
        device = inputs.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else inputs.dtype
        owners, order = experts.flatten().sort(stable=True)
        rows = order // experts.shape[1]
        ends = torch.searchsorted(owners, torch.arange(weights.shape[1], device=owners.device), right=True).int()
        gate, up = functional.grouped_mm(inputs.to(dtype)[rows], self.gate_up_proj.to(dtype).mT, offs=ends).chunk(2, -1)
        neurons = functional.silu(gate) * up * weights[rows, owners, None].to(dtype)
        outputs = functional.grouped_mm(neurons, self.down_proj.to(dtype).mT, offs=ends)
        return outputs[order.argsort()].view(*experts.shape, -1).sum(1)


class Routed(nn.Module):
    def __init__(self, config: HySparseConfig) -> None:
        super().__init__()
        self.gate = Router(config)
        self.experts = Experts(config)
        shared = config.shared_expert_intermediate_size
        self.shared_expert = Dense(config.hidden_size, shared) if shared else None

    def forward(self, inputs: Tensor) -> Tensor:
        rows = inputs.flatten(0, -2)
        output: Tensor = self.experts(rows, *self.gate(rows)).view(inputs.shape)
        return output if self.shared_expert is None else output + self.shared_expert(inputs)
