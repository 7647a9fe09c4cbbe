"""GGUF files written by the `gguf` package."""

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

HIDDEN, VOCABULARY = 256, 96
# Where a block has its f16 factors, and about how large its values are when those are one.
BLOCKS = {
    "Q4_0": ([0], 4),
    "Q4_1": ([0, 2], 4),
    "Q5_0": ([0], 9),
    "Q5_1": ([0, 2], 9),
    "Q8_0": ([0], 70),
    "Q2_K": ([80, 82], 15),
    "Q3_K": ([108], 40),
    "Q4_K": ([0, 2], 250),
    "Q5_K": ([0, 2], 500),
    "Q6_K": ([208], 1300),
    "IQ4_NL": ([0], 70),
    "IQ4_XS": ([0], 1200),
    "MXFP4": ([], 1),
    "NVFP4": ([], 1),
}


def random_blocks(rng, name, rows):
    """Any bytes at all, but for factors that keep the values small."""
    size, width = gguf.GGML_QUANT_SIZES[Type[name]]
    blocks = rng.integers(0, 256, (rows * HIDDEN // size, width), np.uint8)
    places, typical = BLOCKS.get(name, ([], 1))
    signs = rng.choice([-1, 1], (len(blocks), 1))
    for place in places:
        factors = signs * rng.uniform(0.5, 1, signs.shape) / typical / HIDDEN**0.5
        blocks[:, place : place + 2] = factors.astype(np.float16).view(np.uint8)
    if name == "MXFP4":
        blocks[:, 0] = rng.integers(120, 123, len(blocks))
    if name == "NVFP4":
        blocks[:, :4] = rng.integers(4, 16, (len(blocks), 4))
    return blocks.reshape(rows, -1)


def write_llama(path, types, *, as_floats=False, settings=None, tensors=None, vocabulary=VOCABULARY, **splitting):
    """A model of one layer, whose matrices take the types in turn."""
    rng = np.random.default_rng(0)
    writer = gguf.GGUFWriter(path, "llama", **splitting)
    sizes = {"block_count": 1, "context_length": 128, "embedding_length": HIDDEN, "feed_forward_length": HIDDEN}
    sizes |= {"attention.head_count": 4, "attention.head_count_kv": 1, "attention.layer_norm_rms_epsilon": 1e-5}
    for key, value in ({f"llama.{key}": value for key, value in sizes.items()} | (settings or {})).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    heights = {"token_embd": vocabulary, "blk.0.attn_k": 64, "blk.0.attn_v": 64}
    heights |= {f"blk.0.{name}": HIDDEN for name in ("attn_q", "attn_output", "ffn_gate", "ffn_up", "ffn_down")}
    for index, (name, rows) in enumerate(heights.items()):
        kind = types[index % len(types)]
        blocks = random_blocks(rng, kind, rows)
        if as_floats:
            writer.add_tensor(f"{name}.weight", gguf.dequantize(blocks, Type[kind]))
        else:
            writer.add_tensor(f"{name}.weight", blocks, raw_dtype=Type[kind])
    for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        writer.add_tensor(f"{name}.weight", rng.uniform(0.5, 1.5, HIDDEN).astype(np.float32))
    for name, values in (tensors or {}).items():
        writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def vocabulary_settings(tokenizer, pre, **more):
    """As llama.cpp's converter writes a byte-level tokenizer.json."""
    ids = tokenizer["model"]["vocab"] | {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    kinds = {token["id"]: 3 if token["special"] else 4 for token in tokenizer["added_tokens"]}
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in tokenizer["model"]["merges"]]
    keys = {"model": "gpt2", "pre": pre, "tokens": sorted(ids, key=ids.get), "merges": merges}
    keys |= {"token_type": [kinds.get(i, 1) for i in range(len(ids))], **more}
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
