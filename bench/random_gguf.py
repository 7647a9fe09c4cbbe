"""A GGUF of a Qwen3.5 shape with random weights and no tokenizer. Needs `pip install gguf`.

    python bench/random_gguf.py qwen3.8-27b Q4_K_M FILE

In Q4_K_M each matrix has the type that llama-quantize gives it. Its blocks are random bytes with small scales.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

VOCABULARY = 248320


class Shape(NamedTuple):
    layers: int
    hidden: int
    ffn: int
    heads: int
    kv_heads: int
    value_heads: int
    tied: bool


SHAPES = {
    "qwen3.5-0.8b": Shape(24, 1024, 3584, 8, 2, 16, True),
    "qwen3.8-27b": Shape(64, 5120, 17408, 24, 4, 48, False),
}


def _tensors(model: Shape) -> Iterator[tuple[str, tuple[int, ...]]]:
    hidden, values = model.hidden, 128 * model.value_heads
    common = {"attn_norm": (hidden,), "post_attention_norm": (hidden,), "ffn_down": (hidden, model.ffn)}
    common |= dict.fromkeys(["ffn_gate", "ffn_up"], (model.ffn, hidden))
    full = {"attn_q": (512 * model.heads, hidden), "attn_output": (hidden, 256 * model.heads)}
    full |= {"attn_q_norm": (256,), "attn_k_norm": (256,)}
    full |= dict.fromkeys(["attn_k", "attn_v"], (256 * model.kv_heads, hidden))
    linear = {"attn_qkv": (4096 + values, hidden), "attn_gate": (values, hidden), "ssm_out": (hidden, values)}
    linear |= {"ssm_conv1d": (4096 + values, 4), "ssm_norm": (128,)}
    linear |= dict.fromkeys(["ssm_alpha", "ssm_beta"], (model.value_heads, hidden))
    yield from {"token_embd.weight": (VOCABULARY, hidden), "output_norm.weight": (hidden,)}.items()
    if not model.tied:
        yield "output.weight", (VOCABULARY, hidden)
    for layer in range(model.layers):
        for name, shape in (common | (full if layer % 4 == 3 else linear)).items():
            yield f"blk.{layer}.{name}.weight", shape
        if layer % 4 != 3:
            yield from ((f"blk.{layer}.{name}", (model.value_heads,)) for name in ("ssm_a", "ssm_dt.bias"))


def _type_of(name: str, shape: tuple[int, ...], model: Shape, mixture: str) -> Type:
    if shape[1:] <= (4,):
        return Type.F32
    if mixture == "F16":
        return Type.F16
    if not name.startswith("blk."):
        return Type.Q6_K if model.tied or name == "output.weight" else Type.Q4_K
    layer, kind, eighth = int(name.split(".")[1]), name.split(".")[2], model.layers // 8
    favoured = not eighth <= layer < 7 * eighth or (layer - eighth) % 3 == 2
    return Type.Q6_K if favoured and kind in ("ffn_down", "attn_v", "attn_qkv") else Type.Q4_K


def _values(name: str, shape: tuple[int, ...], kind: Type, rng: np.random.Generator) -> np.ndarray:
    if len(shape) == 1:
        return np.full(shape, -1 if name.endswith("ssm_a") else 1, np.float32)
    if kind in (Type.F32, Type.F16):
        values = (rng.random(shape, np.float32) - 0.5) * (12 / shape[-1]) ** 0.5
        return values.astype(np.float16 if kind == Type.F16 else np.float32)
    size, width = gguf.GGML_QUANT_SIZES[kind]
    blocks = rng.integers(0, 256, (100_003, width), np.uint8)  # a prime, so that rows differ
    scales = rng.choice([-1, 1], (len(blocks), 1)) / shape[-1] ** 0.5
    if kind == Type.Q4_K:
        blocks[:, :4] = (scales * [1 / 250, 7.5 / 250]).astype(np.float16).view(np.uint8)
    else:
        blocks[:, -2:] = (scales / 1300).astype(np.float16).view(np.uint8)
    return np.resize(blocks, (shape[0], shape[1] // size * width))


def write(preset: str, mixture: str, target: Path) -> None:
    model, writer, rng = SHAPES[preset], gguf.GGUFWriter(target, "qwen35"), np.random.default_rng(0)
    sizes = {"block_count": model.layers, "context_length": 262144, "vocab_size": VOCABULARY}
    sizes |= {"embedding_length": model.hidden, "feed_forward_length": model.ffn, "rope.dimension_count": 64}
    sizes |= {"attention.head_count": model.heads, "attention.head_count_kv": model.kv_heads}
    sizes |= {"attention.key_length": 256, "attention.value_length": 256, "ssm.conv_kernel": 4, "ssm.state_size": 128}
    sizes |= {"ssm.inner_size": 128 * model.value_heads, "ssm.time_step_rank": model.value_heads, "ssm.group_count": 16}
    for key, size in sizes.items():
        writer.add_uint32(f"qwen35.{key}", size)
    writer.add_rope_dimension_sections([11, 11, 10, 0])
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_tokenizer_model("none")
    tensors = [(name, shape, _type_of(name, shape, model, mixture)) for name, shape in _tensors(model)]
    for name, shape, kind in tensors:
        stored = gguf.quant_shape_to_byte_shape(shape, kind)
        writer.add_tensor_info(name, stored, np.dtype(np.uint8), int(np.prod(stored)), kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for tensor in tensors:
        writer.write_tensor_data(_values(*tensor, rng))
    writer.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("preset", choices=SHAPES)
    parser.add_argument("mixture", choices=["F16", "Q4_K_M"])
    parser.add_argument("target", type=Path)
    write(**vars(parser.parse_args()))
