"""Small teachers with random weights."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from hysparse.options import BUNDLED_MODEL
from hysparse.training.trainer import copy_tokenizer

SETTINGS = {
    "llama": {"attention_bias": True},
    "mistral": {"sliding_window": 6},
    "qwen2": {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 3},
    "qwen3": {},
    "smollm3": {"no_rope_layer_interval": 2, "pad_token_id": None, "bos_token_id": None, "eos_token_id": None},
}


def write_teacher(folder, family, layers=6, seed=0, **settings):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
    settings = {"head_dim": 16, "max_position_embeddings": 1024, **sizes, **SETTINGS[family], **settings}
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(family, vocab_size=264, num_hidden_layers=layers, **settings)
    )
    for weight in model.parameters():
        weight.data += torch.randn_like(weight) * 0.1
    model.save_pretrained(folder)
    copy_tokenizer(BUNDLED_MODEL, folder)
    return model
