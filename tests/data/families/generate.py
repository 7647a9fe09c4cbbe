"""Writes the tiny random checkpoints beside this file, and what their authors' code computes from them.

Needs torch, transformers and compressed-tensors:  python tests/data/families/generate.py [NAME]...
For Embla, its authors' modeling_embla.py and configuration_embla.py must be importable as the package `embla`.
"""

import json
import shutil
import sys
import zlib
from pathlib import Path

import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from configs import CONFIGS, RESAVED, VOCABULARY
from safetensors.torch import load_file, save_file
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    FineGrainedFP8Config,
    Mxfp4Config,
)

PROMPT_LENGTHS = (1, 19, 83)
FP8_LARGEST = 448


def randomize(model):
    """Moves every weight off its initial value, so that one left out or misplaced shows."""
    for name, tensor in model.state_dict().items():
        if tensor.dim() >= 2:
            tensor.normal_(0, tensor.shape[-1] ** -0.5)
        else:
            tensor.add_(torch.randn_like(tensor) * (1 if "sinks" in name else 0.2))
        # Some heads must remember far back.
        if name.endswith("A_log"):
            tensor.uniform_(-5, 1)
        # Gemma 4 does not scale its scores; its trained key norms are about this small instead.
        if model.config.model_type.startswith("gemma4") and "k_norm" in name:
            tensor.mul_(0.125)


def compress(model, settings, folder):
    """Has the compressed-tensors library write the checkpoint, with a different scale everywhere."""
    apply_quantization_config(model, QuantizationConfig.model_validate(settings))
    for module in model.modules():
        if scheme := getattr(module, "quantization_scheme", None):
            levels = FP8_LARGEST if scheme.weights.type == "float" else 2 ** (scheme.weights.num_bits - 1)
            module.weight_scale.uniform_(0.5, 1).mul_(module.weight.abs().max() / levels)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)


def store_as_block_fp8(path, block_rows, block_cols):
    tensors = load_file(path)
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        rows, cols = tensors[name].shape
        blocks = tensors[name].float().view(rows // block_rows, block_rows, cols // block_cols, block_cols)
        scales = blocks.abs().amax((1, 3), keepdim=True) / FP8_LARGEST
        tensors[name] = (blocks / scales).view(rows, cols).to(torch.float8_e4m3fn)
        tensors[name + "_scale_inv"] = scales[:, 0, :, 0].contiguous()
    save_file(tensors, path, {"format": "pt"})


def store_as_mxfp4(path):
    """Any bytes will do. The scales are large enough for the activation's limits to matter."""
    tensors = load_file(path)
    for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, cols, rows = tensors.pop(name).shape
        least = 123 if "gate_up" in name else 117
        tensors[name + "_blocks"] = torch.randint(256, (experts, rows, cols // 32, 16), dtype=torch.uint8)
        tensors[name + "_scales"] = torch.randint(least, least + 3, (experts, rows, cols // 32), dtype=torch.uint8)
    save_file(tensors, path, {"format": "pt"})


def register_embla():
    from embla.modeling_embla import EmblaConfig, EmblaForCausalLM

    AutoConfig.register("embla", EmblaConfig)
    AutoModelForCausalLM.register(EmblaConfig, EmblaForCausalLM)


def write_ngram_table(config, folder):
    table = torch.randn(config.engram_table_rows, config.engram_head_dim, dtype=torch.bfloat16)
    save_file({"weight": table}, folder / "engram_table.safetensors")


def model_class(config):
    return AutoModelForImageTextToText if config["model_type"] in ("qwen3_5", "mistral3") else AutoModelForCausalLM


def add_drafter(path, hidden):
    """As Qwen's checkpoints have it. Transformers does not write it."""
    tensors, layer = load_file(path), "model.language_model.layers.1."
    shapes = {f"layers.0.{name.removeprefix(layer)}": each.shape for name, each in tensors.items() if layer in name}
    shapes |= {f"{name}.weight": [hidden] for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}
    for name, shape in (shapes | {"fc.weight": [hidden, 2 * hidden]}).items():
        tensors[f"mtp.{name}"] = (torch.randn(shape) * (shape[-1] ** -0.5 if len(shape) > 1 else 0.5)).bfloat16()
    save_file(tensors, path, {"format": "pt"})


def write_checkpoint(folder, config):
    """Returns the arguments that load it as floats."""
    quantization = config.get("quantization_config", {})
    plain = {key: value for key, value in config.items() if key != "quantization_config"}
    (folder / "config.json").write_text(json.dumps(plain))
    model = model_class(config).from_config(AutoConfig.from_pretrained(folder), dtype=torch.bfloat16)
    randomize(model)
    if quantization.get("quant_method") == "compressed-tensors":
        compress(model, quantization, folder)
        return {}
    model.save_pretrained(folder)
    if config["model_type"] == "embla":
        write_ngram_table(model.config, folder)
    if config["model_type"] == "qwen3_5":
        add_drafter(folder / "model.safetensors", config["text_config"]["hidden_size"])
    if folder.name not in RESAVED:
        (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    if not quantization:
        return {}
    if quantization["quant_method"] == "mxfp4":
        store_as_mxfp4(folder / "model.safetensors")
        return {"quantization_config": Mxfp4Config(dequantize=True)}
    store_as_block_fp8(folder / "model.safetensors", *quantization["weight_block_size"])
    return {"quantization_config": FineGrainedFP8Config(dequantize=True)}


def expectation(model, length):
    def logprobs(ids):
        return model(input_ids=torch.tensor([ids]), use_cache=False).logits[0].double().log_softmax(-1)

    prompt = torch.randint(VOCABULARY, (length,)).tolist()
    rows = logprobs(prompt)
    tokens, top_logprobs = [], []
    for _ in range(6):
        values, ids = (part.tolist() for part in logprobs(prompt + tokens)[-1].topk(5))
        tokens.append(ids[0])
        top_logprobs.append([{"id": i, "logprob": round(x, 6)} for i, x in zip(ids, values, strict=True)])
    return {
        "prompt": prompt,
        "prompt_logprobs": [round(rows[row, token].item(), 6) for row, token in enumerate(prompt[1:])],
        "tokens": tokens,
        "top_logprobs": top_logprobs,
    }


def generate(name):
    if CONFIGS[name]["model_type"] == "embla":
        register_embla()
    folder = Path(__file__).parent / name
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    torch.manual_seed(zlib.crc32(name.encode()))
    arguments = write_checkpoint(folder, CONFIGS[name])
    (folder / "generation_config.json").unlink(missing_ok=True)
    model, report = model_class(CONFIGS[name]).from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True, **arguments
    )
    model.float()  # MXFP4 is read into bf16, which holds it exactly
    assert not report["missing_keys"], report
    expected = [expectation(model, length) for length in PROMPT_LENGTHS]
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    with torch.no_grad():
        for family in sys.argv[1:] or CONFIGS:
            generate(family)
