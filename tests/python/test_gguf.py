"""GGUF files, against llama.cpp's results and the `gguf` package's values."""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
from gguf_files import BLOCKS, HIDDEN, write_llama

import hysparse
from hysparse import _native
from hysparse.options import EngineOptions

FILES = sorted((Path(__file__).parents[1] / "data" / "gguf").glob("*.gguf"))
PROMPT = random.Random(0).choices(range(96), k=12)


def logprobs(model, prompt=PROMPT, device="cpu", **options):
    with hysparse.Engine(model, device=device, threads=1, memory=64 << 20, **options) as engine:
        return [each.logprob for each in engine.generate(prompt, max_tokens=1, prompt_logprobs=True).prompt_logprobs]


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_every_family_gives_what_llama_cpp_gives(path):
    expected = json.loads(path.with_suffix(".json").read_bytes())
    # llama.cpp looks GELU up in a table of f16.
    tolerance = 3e-2 if "gemma" in path.name else 1e-3
    assert logprobs(path, expected["prompt"]) == pytest.approx(expected["prompt_logprobs"], abs=tolerance)


@pytest.mark.parametrize("kind", BLOCKS)
def test_every_type_keeps_its_values(tmp_path, kind):
    stored, floats = write_llama(tmp_path / "a.gguf", [kind]), write_llama(tmp_path / "b.gguf", [kind], as_floats=True)
    expected = logprobs(floats, device="reference")
    assert logprobs(stored, device="reference") == expected
    assert logprobs(stored) == pytest.approx(expected, abs=1e-3)
    assert logprobs(stored, quantize="int4") == logprobs(stored) or kind == "Q8_0"


@pytest.mark.parametrize("seed", range(6))
def test_types_may_be_mixed(tmp_path, seed):
    kinds = random.Random(seed).sample(sorted(BLOCKS), 8)
    stored, floats = write_llama(tmp_path / "a.gguf", kinds), write_llama(tmp_path / "b.gguf", kinds, as_floats=True)
    assert logprobs(stored) == pytest.approx(logprobs(floats), abs=1e-3)


@pytest.mark.parametrize("kind", ["Q4_K", "Q5_K", "Q6_K", "Q8_0"])
def test_weights_take_little_more_than_the_file(tmp_path, command, kind):
    path = write_llama(tmp_path / "a.gguf", [kind])
    with hysparse.Engine(path, device="cpu", memory=1 << 20) as engine:
        taken = engine.info.weight_bytes
    assert 0.98 < taken / path.stat().st_size < 1.04
    assert _native.estimate_cost(EngineOptions().to_native(path), 1).model.weight_bytes == pytest.approx(
        taken, rel=0.01
    )


def test_a_split_model_opens_from_any_part_or_its_folder(tmp_path, refusal):
    expected = logprobs(write_llama(tmp_path / "whole.gguf", ["Q4_K"]))
    (folder := tmp_path / "parts").mkdir()
    write_llama(folder / "m.gguf", ["Q4_K"], split_max_tensors=4)
    first, second, third = sorted(folder.iterdir())
    assert logprobs(first) == logprobs(third) == logprobs(folder) == expected
    assert "must end in -00001-of-00003.gguf" in refusal("cost", shutil.copy(first, tmp_path / "renamed.gguf"))
    second.unlink()
    assert f"{second} is missing" in refusal("cost", first)


def test_a_folder_lists_its_choices(tmp_path, refusal):
    paths = [write_llama(tmp_path / f"m-{kind}.gguf", [kind]) for kind in ("Q4_0", "Q8_0")]
    assert "one of Q4_0, Q8_0" in refusal("cost", tmp_path)
    assert logprobs(f"{tmp_path}:q8_0") == logprobs(paths[1].rename(tmp_path / "sha256-0123")) != logprobs(paths[0])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"types": ["Q4_K", "IQ3_XXS"]}, "the type IQ3_XXS, which is not supported"),
        ({"types": ["IQ2_XS"]}, "the nearest is Q2_K"),
        ({"settings": {"general.type": "mmproj"}}, "is a vision projector"),
        ({"settings": {"general.type": "adapter"}}, "is a LoRA adapter"),
        ({"settings": {"general.architecture": "mamba"}}, '"mamba" is not supported'),
        ({"settings": {"llama.expert_count": 8}}, "llama.expert_count is not supported"),
        ({"settings": {"llama.attention.causal": False}}, "a model for embeddings"),
        ({"settings": {"llama.rope.scaling.type": "longrope", "llama.rope.scaling.factor": 2.0}}, "longrope"),
        ({"settings": {"llama.block_count": 2}}, "blk.1.attn_norm.weight is missing"),
        ({"tensors": {"blk.0.ffn_up.bias": np.zeros(HIDDEN, np.float32)}}, "blk.0.ffn_up.bias has no place"),
    ],
)
def test_what_is_not_supported_is_named(tmp_path, refusal, arguments, cause):
    path = write_llama(tmp_path / "a.gguf", **{"types": ["Q8_0"]} | arguments)
    assert cause in refusal("run", "hello", "--model", path)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.gguf", b"<html>Not found</html>", "is not a GGUF file"),
        ("a.gguf", b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        ("a.gguf", b"GGUF\0\0\0\3" + bytes(16), "big-endian"),
        ("pytorch_model.bin", b"PK", "pickle"),
    ],
)
def test_other_files_are_named(tmp_path, refusal, name, content, cause):
    (tmp_path / name).write_bytes(content)
    assert cause in refusal("run", "hello", "--model", tmp_path / name)


def test_a_folder_of_pickles_says_what_to_do(model_copy, refusal):
    (model_copy / "model.safetensors").rename(model_copy / "pytorch_model.bin")
    assert "save_pretrained" in refusal("run", "hello", "--model", model_copy)


def test_neurons_are_skipped_where_the_type_allows(tmp_path):
    (policy := tmp_path / "policy.yaml").write_text("version: 1\nffn: {top_k_share: 0.5}\n")

    def reply(kind, **options):
        path = write_llama(tmp_path / "a.gguf", [kind], **options)
        with hysparse.Engine(path, device="cpu", policy=policy, memory=1 << 24) as engine:
            return [token.logprob for token in engine.generate(PROMPT, max_tokens=8).tokens]

    assert reply("IQ4_XS") == pytest.approx(reply("IQ4_XS", as_floats=True), abs=1e-3)
    with pytest.raises(hysparse.Error, match="skips neurons"):
        reply("Q4_K")


def test_a_drafter_in_the_file_is_used():
    def reply(**options):
        with hysparse.Engine(FILES[0].with_name("qwen3.5.gguf"), device="cpu", memory=1 << 24, **options) as engine:
            return [token.id for token in engine.generate(PROMPT, max_tokens=12).tokens], engine.info.weight_bytes

    (guessed, more), (plain, less) = reply(), reply(speculation="off")
    assert guessed == plain and more > less
