"""AWQ, GPTQ, zero points and NVFP4, against the same values in floats."""

import json
import random
from pathlib import Path

import pytest
import torch
import transformers
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from safetensors.torch import load_file, save_file

import hysparse

FAMILIES = Path(__file__).parents[1] / "data" / "families"
PROMPT = random.Random(0).choices(range(96), k=20)


def logprobs(model, device="cpu", **options):
    with hysparse.Engine(model, device=device, threads=1, memory=64 << 20, **options) as engine:
        return [each.logprob for each in engine.generate(PROMPT, max_tokens=1, prompt_logprobs=True).prompt_logprobs]


def pack(numbers, bits, order=None):
    """Along the last dimension, the first number lowest."""
    fields = numbers.long().unflatten(-1, (-1, 32 // bits))
    return (fields[..., order or slice(None)] << torch.arange(0, 32, bits)).sum(-1).int()


def qweight_tensors(codes, zeros, scales, groups, settings):
    bits = settings["bits"]
    if settings["quant_method"] == "awq":
        order = [0, 2, 4, 6, 1, 3, 5, 7]
        return {"qweight": pack(codes.T, bits, order), "qzeros": pack(zeros.T, bits, order), "scales": scales.T}
    less = settings.get("checkpoint_format") != "gptq_v2"
    qzeros = pack(zeros.T - int(less), bits)
    return {"qweight": pack(codes, bits).T, "qzeros": qzeros, "scales": scales.T, "g_idx": groups.int()}


def write_pair(folder, family, settings, quantize):
    """A quantised copy of a checkpoint, and one with the same values in f32."""
    torch.manual_seed(0)
    config = json.loads((FAMILIES / family / "config.json").read_bytes())
    floats = load_file(FAMILIES / family / "model.safetensors")
    stored = dict(floats)
    for name in [name for name in floats if "_proj" in name and name.endswith(".weight")]:
        floats[name], tensors = quantize(*stored.pop(name).shape)
        stored |= {name.removesuffix("weight") + key: value.contiguous() for key, value in tensors.items()}
    for name, tensors, more in (("stored", stored, {"quantization_config": settings}), ("floats", floats, {})):
        (folder / name).mkdir()
        (folder / name / "config.json").write_text(json.dumps(config | more))
        save_file(tensors, folder / name / "model.safetensors")
    return folder / "stored", folder / "floats"


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"}),
        ("qwen3-next", {"quant_method": "awq", "bits": 4, "group_size": 32}),
        ("llama", {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True}),
        ("llama", {"quant_method": "gptq", "bits": 8, "group_size": -1, "checkpoint_format": "gptq_v2"}),
        ("llama", {"quant_method": "gptq", "bits": 2, "group_size": 16}),
        ("llama", {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True}),
        ("qwen3-next", {"quant_method": "gptq", "bits": 4, "group_size": 16, "desc_act": True}),
        ("qwen3", {"quant_method": "gptq", "bits": 8, "group_size": 32, "desc_act": True}),
    ],
)
def test_awq_and_gptq(tmp_path, family, settings):
    def quantize(rows, cols):
        levels, size = 1 << settings["bits"], settings["group_size"] if settings["group_size"] > 0 else cols
        groups = (torch.randperm(cols) if settings.get("desc_act") else torch.arange(cols)) // size
        codes, zeros = torch.randint(levels, (rows, cols)), torch.randint(1, levels, (rows, cols // size))
        zeros = zeros * 0 + levels // 2 if settings.get("sym") else zeros
        scales = ((torch.rand(zeros.shape) + 1) / levels / cols**0.5).half()
        values = (codes - zeros[:, groups]) * scales.float()[:, groups]
        return values, qweight_tensors(codes, zeros, scales, groups, settings)

    stored, floats = write_pair(tmp_path, family, settings, quantize)
    for device in ("reference", "cpu"):
        assert logprobs(stored, device) == pytest.approx(logprobs(floats, device), abs=1e-4)


def test_nvfp4_of_modelopt(tmp_path):
    levels = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])

    def quantize(rows, cols):
        codes, whole = torch.randint(16, (rows, cols)), torch.rand(()) / 1e4 + 1e-4
        scales = (torch.rand(rows, cols // 16) * 400).to(torch.float8_e4m3fn)
        values = torch.cat([levels, -levels])[codes] * (scales.float() * whole).repeat_interleave(16, 1)
        packed = (codes[:, ::2] | codes[:, 1::2] << 4).to(torch.uint8)
        return values, {"weight": packed, "weight_scale": scales, "weight_scale_2": whole}

    stored, floats = write_pair(tmp_path, "llama", {"quant_method": "modelopt", "quant_algo": "NVFP4"}, quantize)
    assert logprobs(stored) == pytest.approx(logprobs(floats), abs=1e-4)


@pytest.mark.parametrize(
    "weights",
    [
        {"num_bits": 4, "symmetric": False, "strategy": "group", "group_size": 32},
        {"num_bits": 8, "symmetric": False, "strategy": "channel"},
        {"num_bits": 3, "symmetric": False, "strategy": "group", "group_size": 64},
        {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16, "scale_dtype": "float8_e4m3fn"},
    ],
    ids=["int4", "int8", "int3", "nvfp4"],
)
@torch.no_grad()
def test_what_the_compressed_tensors_library_writes(tmp_path, weights):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(FAMILIES / "llama", dtype=torch.float32)
    settings = {"config_groups": {"all": {"targets": ["Linear"], "weights": weights}}, "ignore": ["lm_head"]}
    apply_quantization_config(model, QuantizationConfig.model_validate(settings))
    for module in filter(lambda module: hasattr(module, "weight_scale"), model.modules()):
        if weights.get("type") == "float":
            module.weight_global_scale.uniform_(1000, 2000)
            module.weight_scale.data = torch.randint(4, 9, module.weight_scale.shape) * 16.0
        else:
            module.weight_scale.uniform_(0.5, 1).div_(2 ** weights["num_bits"])
            module.weight_zero_point.random_(-2, 3)
    rows = model(input_ids=torch.tensor([PROMPT])).logits[0].log_softmax(-1)  # it rounds its weights as it runs
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    assert logprobs(tmp_path) == pytest.approx(
        [rows[row, token].item() for row, token in enumerate(PROMPT[1:])], abs=1e-3
    )
