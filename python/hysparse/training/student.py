"""A HySparse2 model that starts from the weights of a Llama- or Qwen-style one."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hysparse.error import Error
from hysparse.training.config import FULL, SLIDING, SPARSE
from hysparse.training.loading import make_config
from hysparse.training.model import HySparseForCausalLM

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
_BLOCK = 6  # the paper's: a full layer and five sparse ones
_SHARED_KEYS = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "rms_norm_eps",
    "tie_word_embeddings",
    "bos_token_id",
)


def student_shape(teacher: PreTrainedModel) -> dict[str, Any]:
    """The teacher's sizes, with the layers arranged as in the paper."""
    config, count = teacher.config, teacher.config.num_hidden_layers
    if count < 3:
        raise Error(f"a HySparse2 model needs at least 3 layers, and the teacher has {count}")
    boundary = min((count + 1) // 2, count - 2)
    middle, head_dim = boundary // 2, teacher.model.layers[0].self_attn.head_dim
    lower = [FULL if layer == middle else SLIDING for layer in range(boundary)]
    upper = [SPARSE if place % _BLOCK else FULL for place in range(count - boundary)]
    return {key: getattr(config, key) for key in _SHARED_KEYS} | {
        "layer_types": lower + upper,
        "kv_bridge": dict.fromkeys(map(str, range(boundary, count, _BLOCK)), middle),
        "head_dim": head_dim,
        "rotary_dim": head_dim,
        "rope_theta": config.rope_parameters["rope_theta"],
        "eos_token_id": teacher.generation_config.eos_token_id,
    }


@torch.no_grad()
def make_student(teacher: PreTrainedModel, shape: dict[str, Any]) -> HySparseForCausalLM:
    """Takes every tensor that has a counterpart. Biases have none."""
    student = HySparseForCausalLM(make_config({}, shape))
    known = teacher.state_dict()
    for name, weight in student.named_parameters():
        if name in known and known[name].shape != weight.shape:
            raise Error(f"the student's {name} would not have the shape of the teacher's")
        if name in known:
            weight.copy_(known[name])
    for index, (layer, model) in enumerate(zip(student.model.layers, teacher.model.layers, strict=False)):
        _adapt(layer.self_attn, model.self_attn, model.input_layernorm.weight)
        if student.config.source(index) is not None:
            layer.self_attn.kv_norm.weight.copy_(model.input_layernorm.weight)
    return student


def _adapt(attention: nn.Module, original: nn.Module, input_scale: Tensor) -> None:
    for name in ("q", "k"):
        if hasattr(original, f"{name}_norm") and hasattr(attention, f"{name}_proj"):
            _fold_norm(getattr(attention, f"{name}_proj").weight, getattr(original, f"{name}_norm").weight, input_scale)
    # Gates start half open: the teacher spends much of its attention on the first token, which a window lacks.
    for name in ("gate_proj", "window_gate_proj"):
        if hasattr(attention, name):
            getattr(attention, name).weight.zero_()
    if attention.kind == SPARSE and not attention.gated:
        attention.o_proj.weight.zero_()  # another layer's values mean nothing to it yet


def _fold_norm(projection: Tensor, norm: Tensor, input_scale: Tensor) -> None:
    """Stands in for a norm of each head, by dividing by the size that the head has for a random input."""
    heads = projection.view(-1, len(norm), projection.shape[1])
    sizes = (heads * input_scale).square().sum(2, keepdim=True).mean(1, keepdim=True).sqrt()
    heads *= norm[:, None] / sizes.clamp(min=1e-12)
