"""`hysparse cost`, `models`, `quantize` and `bench`."""

import json
import subprocess
import sys

import pytest

import hysparse
from hysparse.options import BUNDLED_MODEL


def test_cost_gives_the_papers_figures(command):
    presets = ["hysparse2-80b", "hysparse-80b", "hybrid-swa-80b"]
    costs = [command.json("cost", preset, "--context", 1048576, "--kv-dtype", "fp8") for preset in presets]
    assert [round(cost["cache_bytes"] / 1e9, 2) for cost in costs] == [2.69, 6.72, 12.09]
    flops = [cost["prefill_flops"]["exit"] for cost in costs]
    assert [each / flops[0] for each in flops] == pytest.approx([1, 2.92, 5.02], rel=0.02)
    assert costs[0]["full_attention"]["cache_bytes"] == 49 * 512 * 2**20


def test_cost_counts_the_contexts_beside_the_weights(command):
    formats = ["--kv-dtype", "fp8", "--quantize", "fp8", "--quantize-experts", "int4", "--group-size", "128"]
    cost = command.json("cost", "hysparse2-80b", "--context", "1M", "--memory", "80GiB", *formats)
    assert 40e9 < cost["weight_bytes"] < 50e9
    assert 0 <= 80 * 2**30 - cost["weight_bytes"] - cost["contexts_that_fit"] * cost["cache_bytes"] < 2.69e9
    assert "2.69 GB" in command.output("cost", "hysparse2-80b", *formats)


def test_cost_reads_a_bare_config(command):
    stored = (BUNDLED_MODEL / "model.safetensors").stat().st_size
    cost = command.json("cost", BUNDLED_MODEL / "config.json", "--context", "2k")
    assert 2 * cost["total_parameters"] == pytest.approx(stored, rel=0.01)


def test_models_lists_families_and_presets(command):
    listing = command.output("models")
    assert all(name in listing for name in ("hysparse", "qwen3_moe", "hybrid-swa-80b"))


def test_a_quantised_checkpoint_is_smaller_and_answers(command, tmp_path):
    report = command.json("quantize", BUNDLED_MODEL, "--to", "int8", "-o", tmp_path / "out", "--text-tokens", 300)
    assert report["weight_bytes"]["after"] < 0.6 * report["weight_bytes"]["before"]
    assert 0 < abs(report["perplexity"]["after"] / report["perplexity"]["before"] - 1) < 0.1
    message = "The key for mail is x7f2.\nWhat is the key for mail?"
    assert command.output("run", message, "--model", tmp_path / "out") == "The key for mail is x7f2.\n"
    assert "out" in command.refusal("quantize", BUNDLED_MODEL, "--to", "int8", "-o", tmp_path / "out")


def test_bench_measures_and_extrapolates(command, tmp_path):
    arguments = ["--context", "256,1M", "--measure-up-to", 256, "--batch", "1,2", "--decode-tokens", 4]
    report = command.json("bench", "--model", BUNDLED_MODEL / "config.json", *arguments, "--plot", tmp_path / "p.svg")
    assert report["random_weights"]
    one, two, far = report["rows"]
    assert (one["batch"], two["batch"], two["cache_bytes"]) == (1, 2, 2 * one["cache_bytes"])
    assert all(row["prefill_share"] > 0 and row["decode_share"] > 0 for row in (one, two))
    assert far["note"] == "extrapolated"
    assert far["first_token_s"] > 1000 * one["first_token_s"]
    assert "random weights" in (tmp_path / "p.svg").read_text()


def test_bench_times_no_guesses_unless_it_must(command):
    arguments = ["bench", "--context", 16, "--decode-tokens", 2]
    assert command.json(*arguments)["settings"]["speculation"] == "off"
    assert command.json(*arguments, "--speculation", "always")["settings"]["speculation"] == "always"


def test_bench_replays_a_trace_with_each_kind_of_reuse(command):
    off, prefix, full = command.json("bench", "trace", "--context", "4k", "--turns", 12)["rows"]
    assert off["prompt_tokens"] == prefix["prompt_tokens"] == full["prompt_tokens"]
    assert off["prompt_tokens"] == off["computed_tokens"] > prefix["computed_tokens"] > full["computed_tokens"]


def test_bench_edits_recompute_little(command):
    cold, *edits, append = command.json("bench", "edit", "--context", "4k")["rows"]
    assert cold["computed_tokens"] == 4096
    assert all(0 < edit["computed_tokens"] < 1000 for edit in edits)
    assert 512 <= append["computed_tokens"] < 1000


def test_bench_compares_policies_and_splicing(command, checkout):
    model = ["--model", checkout / "tests/data/families/llama"]
    options = ["--methods", "fixed:0.5", "--rounds", 1, "--decode-tokens", 4]
    rows = command.json("bench", "skipping", *model, "--context", 64, *options)["rows"]
    assert [(row["work"], row["method"]) for row in rows[2:]] == [("decode 1", "none"), ("decode 1", "fixed:0.5")]
    assert rows[2]["time_saved_share"] == 0 and 0.2 < rows[3]["work_saved_share"] < 0.5
    (row,) = command.json("bench", "clear", *model, "--context", 200)["rows"]
    assert row["times_sooner"] == pytest.approx(row["exact_s"] / row["spliced_s"], rel=1e-3)


def test_bench_counts_what_selection_saves_in_each_phase(command, checkout):
    model = ["--model", checkout / "tests/data/families/llama", "--rope-scaling", '{"rope_type":"yarn","factor":64}']
    options = ["--context", "2k", "--decode-tokens", 2, "--rounds", 1, "--methods", "prefill:0.9,pooled:0.9:1"]
    rows = command.json("bench", "skipping", *model, *options)["rows"]
    saving = [(row["work"].split()[0], row["method"]) for row in rows if "work_saved_share" in row]
    assert saving == [("prefill", "prefill:0.9"), ("decode", "pooled:0.9:1")]


def test_the_version_is_the_projects(command, checkout):
    assert command.output("--version").split() == ["hysparse", hysparse.__version__]
    assert f'version = "{hysparse.__version__}"' in (checkout / "pyproject.toml").read_text()


def test_bench_runs_a_gguf_with_its_own_weights(command, checkout):
    report = command.json("bench", "edit", "--model", checkout / "tests/data/gguf/llama.gguf", "--context", 64)
    assert not report["random_weights"]


def test_bench_prints_a_table(command):
    title, *header, row = command.output("bench", "mixed", "--context", "512", "--batch", 2).splitlines()
    assert "needle-4m" in title
    assert "gap" in header[-1]
    assert row.split()[:2] == ["512", "2"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["cost", "absent-80b"], "absent-80b"),
        (["cost", "--context", "0"], "length"),
        (["bench", "--context", "4M"], "limit"),
        (["bench", "trace", "--modes", "most"], "most"),
        (["bench", "skipping", "--methods", "fixed:2"], "fixed:2"),
        (["bench", "--plot", "plot.txt"], "plot.txt"),
        (["quantize", BUNDLED_MODEL, "-o", "out"], "--to"),
    ],
)
def test_bad_input_gets_one_line(refusal, arguments, cause):
    assert cause in refusal(*arguments)


def test_the_recall_benchmark_runs(checkout):
    arguments = [sys.executable, checkout / "bench/recall.py", "--context", "1k", "--questions", "8"]
    assert json.loads(subprocess.check_output(arguments))["correct"] == 8
