import json
import random
import re
import shutil
import subprocess
from pydoc_data.topics import topics

import pytest
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import hysparse
from hysparse.calibration.passages import choose_passages
from hysparse.options import BUNDLED_MODEL
from hysparse.text.documents import Document
from hysparse.text.tokenizer import Tokenizer

TEXTS = [text[:700] for text in topics.values() if len(text) > 700][:12]
QUICK = ("--device", "cpu", "--threads", "1", "--context", "512", "--samples", "3")


def write_model(folder, layers, idle_from):
    """A random Llama whose later layers add nothing, so that skipping them is free."""
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=Tokenizer(BUNDLED_MODEL).size,
        hidden_size=64,
        intermediate_size=256,
        num_hidden_layers=layers,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.2,
    )
    model = AutoModelForCausalLM.from_config(config)
    torch.nn.init.constant_(model.model.norm.weight, 1 + idle_from / 16)
    for layer in model.model.layers[idle_from:]:
        torch.nn.init.zeros_(layer.self_attn.o_proj.weight)
        torch.nn.init.zeros_(layer.mlp.down_proj.weight)
    model.save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(BUNDLED_MODEL / name, folder)
    return folder


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "docs.jsonl"
    path.write_text("".join(json.dumps({"text": text}) + "\r\n" for text in TEXTS), encoding="utf-8-sig")
    return path


@pytest.fixture(scope="module")
def calibrated(command, data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("calibrated")
    model, policy = write_model(folder / "model", 8, 2), folder / "policy.yaml"
    done = command("calibrate", "--model", model, "--data", data, "-o", policy, "--plot", folder / "a.png", *QUICK)
    assert done.returncode == 0, done.stderr
    return model, policy, done


def rises(report, method):
    return [float(rise) for rise in re.findall(rf"^\| {method} \|[^|]*\|[^|]*\| ([-+\d.]+)%", report, re.MULTILINE)]


def test_calibration_finds_what_is_free_and_reports_every_method(calibrated):
    _, policy, done = calibrated
    report = policy.with_suffix(".report.md").read_text()
    assert rises(report, "fixed depth") == rises(report, "fixed depth, in decode too") == [0.0] * 4
    for method in (
        "dynamic depth",
        "settled heads",
        "local heads",
        "local layers",
        "adaptive selection",
        "sparse prefill",
        "pooled selection, 2 anchors",
    ):
        assert rises(report, method), method
    for method in ("top neurons", "top groups of 16", "predicted neurons"):
        assert any(rises(report, method)), method
    assert done.stdout.strip() in report
    assert re.search(r"\[1/\d+(, up to [\d:]+ left)?\] choosing anchors", done.stderr)
    assert (policy.parent / "a.png").stat().st_size > 1000
    assert not list(policy.parent.glob("*.partial")) + list(policy.parent.glob("*.progress"))


def test_the_policy_runs_and_serves_only_its_model(command, calibrated, tmp_path):
    model, policy, _ = calibrated
    assert re.search(r"^version: 1$.*fingerprint", policy.read_text(), re.MULTILINE | re.DOTALL)
    assert command.json("run", "--model", model, "--policy", policy, "--raw", "--max-tokens", 2, TEXTS[0])["usage"]
    if "predictor" not in policy.read_text():
        command.output("quantize", model, "--to", "int8", "--text-tokens", 0, "-o", tmp_path / "small")
        command.output("run", "--model", tmp_path / "small", "--policy", policy, "--raw", "--max-tokens", 1, "Hi")
    other = write_model(tmp_path, 8, 3)
    assert "another model" in command.refusal("run", "--model", other, "--policy", policy, "--raw", "Hi")


def test_it_starts_from_a_deeper_models_policy_and_hard_samples_raise_the_depth(command, tmp_path):
    start = tmp_path / "start.yaml"
    start.write_text("max_layers: 40\nmin_layers: 5\ncalibration: {dataset: docs.jsonl, sample_count: 3}")
    depths = []
    for hard in (False, True):
        lines = [json.dumps({"text": text, "hard": hard}) for text in TEXTS]
        (tmp_path / "docs.jsonl").write_text("\n".join(lines))
        four = write_model(tmp_path / "model", 4, 1)
        command.output("calibrate", "--model", four, "--from", start, "-o", tmp_path / "p.yaml", *QUICK[:-2])
        report = (tmp_path / "p.report.md").read_text()
        assert rises(report, "the starting policy") and not rises(report, "top neurons")
        depths.append(re.findall(r"fixed depth \| (\d) layers", report))
    assert depths == [["2", "1"], ["2"]]


def test_a_run_that_was_killed_goes_on(command, calibrated, data, tmp_path):
    (tmp_path / "start.yaml").write_text("selection: {prefill: {max_tokens: 32, recent_tokens: 8}}")
    arguments = ["calibrate", "-m", calibrated[0], "--data", data, "--from", tmp_path / "start.yaml", *QUICK]
    arguments += ["-o", tmp_path / "p.yaml"]
    with subprocess.Popen([command.program, *arguments], stderr=subprocess.PIPE, text=True) as process:
        first = next(line for line in process.stderr if "sparse prefill" in line)
        process.kill()
    again = command(*arguments)
    # Times would not repeat to the last digit.
    assert again.returncode == 0 and "cut off" in again.stderr and first.partition("]")[2] in again.stderr


def test_the_bundled_policy_is_found_by_name_and_cost_counts_what_it_saves(command):
    report = command.json("cost", "smollm3-3b", "--context", "64k", "--policy", "smollm3-3b")
    own, layer = report["with_policy"], 2 * 4 * 128 * 2
    assert own["decode_cache_bytes"] == layer * (3 * 65536 + 33 * (4096 + 512))
    assert 0.5 < own["prefill_flops"]["demand"] / report["prefill_flops"]["demand"] < 0.62
    assert "past the 65,536" in command("cost", "smollm3-3b", "--context", "65k").stderr
    assert "another model" in command.refusal("run", "--policy", "smollm3-3b", "Hi")


def test_when_nothing_can_be_skipped_the_policy_says_so_and_is_exact(command, tmp_path):
    (tmp_path / "short.txt").write_text(TEXTS[0][:200])
    texts = [argument for _ in range(3) for argument in ("--data", tmp_path / "short.txt")]
    start, policy = tmp_path / "start.yaml", tmp_path / "policy.yaml"
    start.write_text("min_layers: 2")  # which the bundled model's plan does not allow
    done = command("calibrate", *texts, "--from", start, "-o", policy, *QUICK)
    assert "the policy skips nothing" in done.stdout
    assert "only 0 of 3 passages are long" in done.stderr
    scores = []
    for each in (None, policy):
        with hysparse.Engine("needle-4m", device="cpu", policy=each) as engine:
            scores.append([token.logprob for token in engine.generate(TEXTS[1], max_tokens=4).tokens])
    assert scores[0] == scores[1]


def test_bad_input_is_refused_and_keeps_the_old_policy(command, data, tmp_path):
    policy = tmp_path / "policy.yaml"
    policy.write_text("# mine")
    (tmp_path / "tiny.txt").write_text("Too short.")
    (tmp_path / "bad.jsonl").write_text('{"text": "a"}\n{"text": "b", "hard": "very"}')
    for arguments, words in [
        ((), "--data is needed"),
        (("--data", tmp_path / "tiny.txt"), "add text"),
        (("--data", tmp_path / "bad.jsonl"), "line 2"),
        (("--data", data, "--max-loss", 2), "--max-loss"),
    ]:
        assert words in command.refusal("calibrate", "-o", policy, "--force", *arguments)
    assert policy.read_text() == "# mine"


@pytest.mark.parametrize("seed", range(8))
def test_sets_share_no_text_and_mix_lengths(seed, tmp_path):
    rng = random.Random(seed)
    words = iter(range(10**6))
    sizes = [rng.randint(1500, 3000) for _ in range(rng.choice([1, 2, 30]))]
    documents = [Document(tmp_path, text=" ".join(f"{next(words):06}" for _ in range(size))) for size in sizes]
    tokenizer = Tokenizer(BUNDLED_MODEL)
    sets = choose_passages(documents, tokenizer, 15, 1024)
    seen = [word for each in sets for p in each for word in re.findall(r"\d{6}", tokenizer.decode(p.tokens))]
    assert len(seen) == len(set(seen))
    for passages in sets:
        assert sorted(len(p.tokens) for p in passages) == [128, 256, 512, 1024, 1024]
