"""GGUF files for llama.cpp: of a Llama-style checkpoint with SmolLM2's tokenizer, or random ones of `qwen3.5-0.8b`."""

import functools
import json
import subprocess
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import gguf
import numpy as np
import random_gguf
from cpu_measure import in_fresh_process
from safetensors import deserialize


def _describe_model(writer: gguf.GGUFWriter, config: dict) -> None:
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(float(config["rope_theta"]))
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])


def _describe_tokenizer(writer: gguf.GGUFWriter, tokenizer: dict) -> None:
    vocabulary = tokenizer["model"]["vocab"]
    special = {token["id"] for token in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_add_bos_token(False)
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    kinds = [gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in range(len(vocabulary))]
    writer.add_token_types(kinds)
    merges = tokenizer["model"]["merges"]
    writer.add_token_merges([merge if isinstance(merge, str) else " ".join(merge) for merge in merges])


def _write_f16(folder: Path, target: Path) -> None:
    config = json.loads((folder / "config.json").read_bytes())
    writer = gguf.GGUFWriter(target, "llama")
    _describe_model(writer, config)
    _describe_tokenizer(writer, json.loads((folder / "tokenizer.json").read_bytes()))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    head_dim = config["hidden_size"] // config["num_attention_heads"]
    for name, tensor in sorted(deserialize((folder / "model.safetensors").read_bytes())):
        if tensor["dtype"] != "BF16":
            raise ValueError(f"{name} is {tensor['dtype']}, not BF16")
        bits = np.frombuffer(tensor["data"], np.uint16).astype(np.uint32) << 16
        values = bits.view(np.float32).reshape(tensor["shape"])
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp rotates neighbouring dimensions, where the checkpoint rotates a head's two halves.
            values = values.reshape(-1, 2, head_dim // 2, values.shape[1]).transpose(0, 2, 1, 3).reshape(values.shape)
        stored = values.astype(np.float16) if values.ndim == 2 else values
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def gguf_files(folder: Path | None, formats: Iterable[str], tools: Path) -> Iterator[tuple[str, Path]]:
    """Each format and a temporary file in it. With no `folder`, of the hybrid. `tools` has llama-quantize."""
    with tempfile.TemporaryDirectory() as scratch:
        original = Path(scratch, "F16.gguf")
        in_fresh_process(
            functools.partial(_write_f16, folder)
            if folder
            else functools.partial(random_gguf.write, "qwen3.5-0.8b", "F16"),
            original,
        )
        for name in formats:
            file = original.with_stem(name)
            if file != original:
                command = [tools / "llama-quantize", "--token-embedding-type", "q8_0", original, file, name]
                subprocess.run(command, capture_output=True, check=True)
            yield name, file
