"""Has llama.cpp convert the tiny checkpoints of ../families, and records what it computes from each GGUF.

    python tests/data/gguf/generate.py LLAMA_CPP_SOURCE LLAMA_QUANTIZE [NAME]...

Needs torch, transformers and llama-cpp-python. The files have no tokenizer.
"""

import ctypes
import itertools
import json
import random
import runpy
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import llama_cpp
import torch

HERE = Path(__file__).parent
FAMILIES = HERE.parent / "families"
PROMPT = random.Random(0).choices(range(96), k=40)
NARROW = {"hidden_size": 32, "head_dim": 16}
SQUARE = {"linear_value_head_dim": 16, "head_dim": 32}  # llama.cpp has no other recurrent heads
MIMO = dict.fromkeys(["head_dim", "swa_head_dim"], 48) | dict.fromkeys(["v_head_dim", "swa_v_head_dim"], 32)
TRUNCATED = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128, "truncate": True}
# Each file's checkpoint, its class in Transformers, changes to its config.json, and the converter's options.
FILES = {
    "llama": ("llama", "LlamaForCausalLM", NARROW, []),
    "smollm3": (
        "smollm3",
        "SmolLM3ForCausalLM",
        {"no_rope_layers": [1, 1, 1, 0], "attention_bias": False} | NARROW,
        ["--fuse-qkv"],
    ),
    "mistral3": ("mistral3", "Mistral3ForConditionalGeneration", {}, []),
    "qwen2": ("qwen2", "Qwen2ForCausalLM", NARROW, []),
    "qwen3": (
        "qwen3",
        "Qwen3ForCausalLM",
        {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}} | NARROW,
        [],
    ),
    "qwen3-moe": (
        "qwen3-moe",
        "Qwen3MoeForCausalLM",
        {"mlp_only_layers": [], "quantization_config": None} | NARROW,
        [],
    ),
    "qwen3-next": ("qwen3-next", "Qwen3NextForCausalLM", {"mlp_only_layers": []} | SQUARE, ["--no-mtp"]),
    "qwen3.5": ("qwen3.5", "Qwen3_5ForConditionalGeneration", SQUARE, []),
    "qwen3.5-moe": ("qwen3.5-moe", "Qwen3_5MoeForCausalLM", SQUARE, ["--no-mtp", "--fuse-gate-up-exps"]),
    "gemma3": ("gemma3", "Gemma3ForCausalLM", {"num_hidden_layers": 6, "sliding_window_pattern": 6} | NARROW, []),
    "gemma4": ("gemma4", "Gemma4ForCausalLM", {}, []),
    "gemma4-moe": ("gemma4-moe", "Gemma4ForCausalLM", {}, []),
    "gpt-oss": ("gpt-oss", "GptOssForCausalLM", {"rope_scaling": TRUNCATED, "head_dim": 16}, []),
    "mimo": (
        "mimo",
        "MiMoV2FlashForCausalLM",
        {"quantization_config": None, "topk_method": "noaux_tc"} | MIMO,
        ["--no-mtp"],
    ),
    "qwen3.5-Q4_K_M": (
        "qwen3.5-moe",
        "Qwen3_5ForCausalLM",
        {"model_type": "qwen3_5_text", "hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2}
        | {"linear_key_head_dim": 64, "linear_value_head_dim": 64, "head_dim": 128, "num_experts": None}
        | {"num_experts_per_tok": None},
        ["--no-mtp"],
    ),
}


def write_folder(family, architecture, changes, folder):
    """Where the settings change, the weights are made anew."""
    config = json.loads((FAMILIES / family / "config.json").read_text())
    if changes:
        text = config.get("text_config", config)
        text |= changes
        for key in [key for key, value in changes.items() if value is None]:
            del text[key]
        torch.manual_seed(0)
        with torch.no_grad():
            runpy.run_path(FAMILIES / "generate.py")["write_checkpoint"](folder, config)
    else:
        shutil.copy(FAMILIES / family / "model.safetensors", folder)
    (folder / "tokenizer.json").write_text(json.dumps({"model": {"vocab": [*range(96)]}, "added_tokens": []}))
    (folder / "config.json").write_text(json.dumps(config | {"architectures": [architecture]}))


def convert(source, folder, target, *options):
    import conversion

    def no_vocabulary(model):
        model.gguf_writer.add_tokenizer_model("none")
        model.gguf_writer.add_vocab_size(96)

    config = json.loads((folder / "config.json").read_text())
    architecture = config["architectures"][0]
    if "MiMo" in architecture:  # the converter reads the published spelling, which Transformers would rewrite
        conversion.ModelBase.load_hparams = staticmethod(lambda *_, **__: dict(config))
    for each in (conversion.get_model_class(architecture), conversion.get_model_class("LlamaForCausalLM")):
        each.set_vocab = no_vocabulary
    sys.argv = ["convert", str(folder), "--outfile", str(target), "--model-name", "tiny", *options]
    runpy.run_path(source / "convert_hf_to_gguf.py", run_name="__main__")


def logprobs(path):
    settings = llama_cpp.llama_context_default_params()
    settings.type_k = settings.type_v = llama_cpp.GGML_TYPE_F32
    settings.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED
    model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
    context, values = llama_cpp.llama_init_from_model(model, settings), []
    for token, following in itertools.pairwise(PROMPT):
        llama_cpp.llama_decode(context, llama_cpp.llama_batch_get_one(ctypes.pointer(llama_cpp.llama_token(token)), 1))
        logits = torch.tensor(llama_cpp.llama_get_logits(context)[:96], dtype=torch.float64)
        values.append(round(logits.log_softmax(-1)[following].item(), 5))
    return values


def generate(source, quantize, name):
    family, architecture, changes, options = FILES[name]
    target = HERE / f"{name}.gguf"
    with tempfile.TemporaryDirectory() as scratch:
        folder, wide = Path(scratch), Path(scratch, "wide.gguf")
        write_folder(family, architecture, changes, folder)
        convert(source, folder, target, "--outtype", "bf16", *options)
        if name.endswith("Q4_K_M"):
            subprocess.run([quantize, shutil.move(target, wide), target, "Q4_K_M"], check=True)
        # The same values in f32, since llama.cpp rounds the inputs of any other product.
        subprocess.run([quantize, "--allow-requantize", target, wide, "F32"], check=True)
        expected = {"prompt": PROMPT, "prompt_logprobs": logprobs(wide)}
    target.with_suffix(".json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    source, quantize, *names = sys.argv[1:]
    sys.path[:0] = [source, f"{source}/gguf-py", str(FAMILIES)]
    for each in names or FILES:
        generate(Path(source), quantize, each)
