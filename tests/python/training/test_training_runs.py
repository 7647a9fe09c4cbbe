"""Recipes, data and whole runs."""

import json
import math
import multiprocessing
import os
import signal
import subprocess
import sys

import pytest
import torch
import yaml
from safetensors.torch import load_file, save_file

import hysparse
from hysparse.options import BUNDLED_MODEL
from hysparse.training import HySparseForCausalLM, Trainer, read_recipe, train
from hysparse.training.data import Batches
from hysparse.training.optimizer import Muon, schedule
from hysparse.training.recipe import Optimizer
from hysparse.training.skipping import sparsify_gradients

TEXT = "The quick brown fox jumps over the lazy dog. " * 30
RECIPE = {
    "data": {"files": ["text.txt"]},
    "model": {
        "hidden_size": 32,
        "layer_types": ["full_attention", "full_attention", "sparse_attention"],
        "kv_bridge": {1: 0},
        "num_attention_heads": 2,
        "head_dim": 16,
        "rotary_dim": 8,
        "sliding_window": 4,
        "sparse_top_k": 4,
        "first_k_dense_replace": 2,
        "intermediate_size": 64,
        "num_experts": 3,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 16,
        "mtp_boundary": 1,
        "mtp_intermediate_size": 32,
        "tie_word_embeddings": True,
    },
    "optimizer": {"lr": 0.01, "adam_lr": 0.02, "weight_decay": 0.1},
    "stages": [
        {"steps": 4, "length": 16, "batch": 4},
        {"steps": 4, "length": 32, "batch": 4, "global_rope_theta": 500},
    ],
    "device": "cpu",
    "log_every": 1,
    "save_every": 3,
}


@pytest.fixture
def recipe(tmp_path):
    """Makes a recipe with some overrides."""
    (tmp_path / "text.txt").write_text(TEXT)
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(RECIPE | {"output": str(tmp_path / "out")}))
    return lambda *overrides: read_recipe(tmp_path / "recipe.yaml", overrides)


def weights(folder):
    return load_file(folder / "model.safetensors")


def engine_loss(folder, **options):
    with hysparse.Engine(str(folder), device="reference", **options) as engine:
        scored = engine.generate(engine.tokenizer.encode(TEXT[:32]), max_tokens=1, prompt_logprobs=True).prompt_logprobs
    return -sum(token.logprob for token in scored) / len(scored)


def loss_of(model):
    ids = torch.tensor([hysparse.Tokenizer(BUNDLED_MODEL).encode(TEXT[:32])])
    return model(ids, labels=ids).loss.item()


def killed_at(step, recipe):
    def report(entry):
        if entry["step"] == step:
            os.kill(os.getpid(), signal.SIGKILL)

    process = multiprocessing.get_context("fork").Process(target=train, args=(recipe, report))
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL


def test_a_run_learns_a_text_that_the_engine_then_recites(recipe, tmp_path):
    log = train(recipe("stages=[{steps: 70, length: 32, batch: 8}]", "save_every=100"))
    assert log[0]["loss"] == pytest.approx(math.log(259), abs=0.2)
    assert log[-1]["mtp_loss"] < 0.3
    with hysparse.Engine(str(tmp_path / "out"), device="cpu") as engine:
        greedy = hysparse.Sampling(temperature=0)
        assert engine.generate(engine.tokenizer.encode(TEXT[:12]), max_tokens=12, sampling=greedy).text == TEXT[12:24]


def test_a_killed_run_resumes_to_the_same_bits(recipe, tmp_path):
    unbroken = train(recipe(f"output={tmp_path / 'unbroken'}"))
    killed_at(7, recipe())
    with pytest.raises(hysparse.Error, match=r"other settings \(seed\)"):
        train(recipe("seed=1"))
    (tmp_path / "text.txt").write_text(TEXT.upper())
    with pytest.raises(hysparse.Error, match="the data has changed"):
        train(recipe())
    (tmp_path / "text.txt").write_text(TEXT)
    steps = []
    log = train(recipe("workers=1", "recompute=true"), lambda entry: steps.append(entry["step"]))
    assert steps == [7, 8]
    assert [entry["loss"] for entry in log] == [entry["loss"] for entry in unbroken]
    torch.testing.assert_close(weights(tmp_path / "out"), weights(tmp_path / "unbroken"), rtol=0, atol=0)
    assert json.loads((tmp_path / "out" / "config.json").read_text())["global_rope_theta"] == 500
    assert train(recipe(), pytest.fail) == log


def test_the_recipe_in_a_runs_record_carries_it_on(recipe, tmp_path):
    killed_at(3, recipe())
    (tmp_path / "saved.json").write_text(
        json.dumps(json.loads((tmp_path / "out/training.json").read_bytes())["recipe"])
    )
    steps = []
    train(read_recipe(tmp_path / "saved.json", [f"output={tmp_path / 'out'}", "log_every=1"]), steps.append)
    assert steps[0]["step"] == 4


def test_two_processes_carry_on_what_one_began(recipe, tmp_path):
    alone = train(recipe(f"output={tmp_path / 'alone'}", "stages.1.accumulate=4"))
    killed_at(3, recipe("stages.1.accumulate=2"))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = ["--nproc-per-node=2", "-m", "hysparse", "train", tmp_path / "recipe.yaml", "stages.1.accumulate=2"]
    done = subprocess.run(
        [*torchrun, *command], capture_output=True, text=True, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    )
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("Step ") == 5
    log = json.loads((tmp_path / "out" / "training.json").read_text())["log"]
    assert [entry["loss"] for entry in log] == pytest.approx([entry["loss"] for entry in alone], abs=1e-4)
    torch.testing.assert_close(weights(tmp_path / "out"), weights(tmp_path / "alone"), rtol=0, atol=1e-3)


def test_a_layer_can_be_added_to_a_model_that_stays_as_it_is(recipe, tmp_path):
    train(recipe("model.mtp_boundary=null", f"output={tmp_path / 'base'}"))
    added = "model={mtp_boundary: 1}", "train_only=[mtp.*]", "stages=[{steps: 8, length: 16, batch: 4}]"
    log = train(recipe(f"start={tmp_path / 'base'}", *added))
    assert log[-1]["mtp_loss"] < log[0]["mtp_loss"]
    kept = {name: tensor for name, tensor in weights(tmp_path / "out").items() if not name.startswith("mtp.")}
    torch.testing.assert_close(kept, weights(tmp_path / "base"), rtol=0, atol=0)


def test_conversations_stay_whole_and_teach_only_the_replies(recipe, tmp_path):
    turns = [{"role": "user", "content": "ask <|end|>"}, {"role": "assistant", "content": "reply"}]
    (tmp_path / "chat.jsonl").write_bytes(b"\xef\xbb\xbf" + (json.dumps({"messages": turns}) + "\r\n\r\n").encode() * 3)
    tokenizer = hysparse.Tokenizer(BUNDLED_MODEL)
    batch = Batches(recipe(f"data.files=[{tmp_path}/*.jsonl]"), tokenizer)[4]
    for ids, labels in zip(batch["input_ids"].tolist(), batch["labels"], strict=True):
        assert tokenizer.decode(labels[labels >= 0].tolist(), keep_special=True) == "reply<|end|>"
        assert tokenizer.decode(ids).startswith("ask <|end|>reply")


def test_an_epoch_shows_each_row_once(recipe, tmp_path):
    (tmp_path / "text.txt").write_text("".join(f"{row:16}" for row in range(16))[:-1])
    batches = Batches(recipe(), hysparse.Tokenizer(BUNDLED_MODEL))
    assert len({tuple(row) for step in range(4) for row in batches[step]["input_ids"]}) == 16


def test_a_generator_makes_the_batches(recipe, tmp_path):
    (tmp_path / "counting.py").write_text(
        "def batch(tokenizer, rng, batch, length, progress, top):\n"
        "    ids = rng.integers(top, size=(batch, length))\n"
        "    return {'input_ids': ids, 'labels': ids, 'logits_to_keep': 4}\n"
    )
    log = train(recipe(f"data={{generator: '{tmp_path}/counting.py:batch', options: {{top: 2}}}}"))
    assert log[-1]["loss"] < log[0]["loss"] - 1


def test_balancing_evens_out_the_experts(recipe):
    router = Trainer(recipe()).model.model.layers[2].mlp.gate
    inputs = torch.randn(600, 32) + router.weight[0].detach() * 100
    before = router(inputs)[0].flatten().bincount()
    for _ in range(200):
        router.balance(0.005)
        after = router(inputs)[0].flatten().bincount()
    assert before.max() > 550
    assert after.max() < 480


@pytest.mark.parametrize("shape", [(24, 40), (40, 24)])
def test_muon_agrees_with_pytorchs(shape):
    torch.manual_seed(0)
    ours, theirs = torch.nn.Parameter(torch.ones(2, *shape)), torch.nn.Parameter(torch.ones(shape))
    settings = {"lr": torch.tensor(0.1), "momentum": 0.9, "weight_decay": 0.1}
    optimizers = Muon([ours], settings), torch.optim.Muon([theirs], **settings, adjust_lr_fn="match_rms_adamw")
    for _ in range(3):
        ours.grad = torch.randn(2, *shape)
        theirs.grad = ours.grad[1].clone()
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours[1], theirs, rtol=0, atol=4e-3)  # theirs works in bf16


def test_the_schedule_warms_up_holds_and_decays():
    rates = [schedule(Optimizer(warmup=0.2, decay=0.4), step, 10) for step in range(10)]
    assert rates == [0.5, 1, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25]


def test_channel_masks_become_narrower_layers(recipe, tmp_path):
    trainer = Trainer(recipe("skipping.channels.keep=0.5"))
    for _ in range(8):
        trainer.step()
    trainer.save(tmp_path / "out")
    assert weights(tmp_path / "out")["model.layers.0.mlp.down_proj.weight"].shape == (32, 32)
    assert engine_loss(tmp_path / "out") == pytest.approx(loss_of(trainer.model), abs=1e-4)


def test_sparse_gradients_follow_their_formulas():
    weight = torch.nn.Parameter(torch.zeros(2, 2))
    weight.grad = torch.tensor([[3.0, -3.0], [1.0, -1.0]])
    deviation = math.sqrt(20 / 3)
    sparsify_gradients([weight], torch.tensor(1.0))
    torch.testing.assert_close(weight.grad, torch.tensor([[3.0, -3.0], [0, 0]]) * (1 + 0.3 * deviation))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optimizer.rate=1", "optimizer.rate is not a setting"),
        ("optimizer.warmup=2", "optimizer.warmup must be from 0 to 1"),
        ("optimizer.lr=.nan", "optimizer.lr must be at least 0"),
        ("stages.0.steps=many", "stages.0.steps must be a whole number"),
        ("stages.5.steps=1", "the recipe has no stages.5.steps"),
        ("stages=[{steps: 1}]", "the recipe lacks stages.0.length"),
        ("stages.0.accumulate=3", "does not split into 3 parts"),
        ("model.hiden_size=8", "model.hiden_size is not a key"),
        ("model.kv_bridge={2: 0}", "kv_bridge must map full layers"),
        ("model.vocab_size=10", "the tokenizer has 259 tokens"),
        ("data.files=[missing.txt]", "no file matches missing.txt"),
        ("data={generator: missing.py}", "must be FILE.py:FUNCTION"),
        ("train_only=[nothing]", "matches none"),
        ("seed=[", "seed is not valid YAML"),
        ("optimizer.adam_lr=1e30", "no longer finite"),
    ],
)
def test_a_bad_recipe_is_refused_by_name(recipe, override, message):
    with pytest.raises(hysparse.Error, match=message):
        train(recipe(override))


def test_a_start_that_does_not_fit_is_refused(recipe, model_copy):
    with pytest.raises(hysparse.Error, match=r"lm_head.weight .* is \[264, 256\], but the config needs \[300, 256\]"):
        Trainer(recipe(f"start={model_copy}", "model={vocab_size: 300}"))
    tensors = {name: tensor.clone() for name, tensor in weights(model_copy).items() if name != "model.norm.weight"}
    save_file(tensors, model_copy / "model.safetensors")
    with pytest.raises(hysparse.Error, match=r"lacks the tensor model\.norm\.weight"):
        Trainer(recipe(f"start={model_copy}", "model={}"))


def test_other_files_are_never_overwritten(recipe, tmp_path):
    with pytest.raises(hysparse.Error, match="is not empty"):
        train(recipe(f"output={tmp_path}"))


def test_the_example_recipe_runs(checkout):
    assert Trainer(read_recipe(checkout / "examples" / "train.yaml")).step().isfinite().all()


def test_predictors_become_a_policy(recipe, tmp_path):
    trainer = Trainer(recipe("skipping.predictor={rank: 16, threshold: 1.2}", "stages.1.steps=20"))
    for _ in range(24):
        trainer.step()
    trainer.save(tmp_path / "out")
    skipping, trained = (
        engine_loss(tmp_path / "out", policy=str(tmp_path / "out" / "policy.yaml")),
        loss_of(trainer.model),
    )
    unmasked = loss_of(HySparseForCausalLM.from_pretrained(tmp_path / "out"))
    assert abs(skipping - trained) < abs(unmasked - trained) / 4
