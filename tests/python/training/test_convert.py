import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM
from typer.testing import CliRunner

from hysparse.cli import app
from hysparse.options import BUNDLED_MODEL
from hysparse.training import HySparseForCausalLM
from hysparse.training.student import make_student, student_shape
from hysparse.training.trainer import copy_tokenizer


def make_teacher(family, layers=4):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = AutoConfig.for_model(family, vocab_size=264, num_hidden_layers=layers, head_dim=16, **sizes)
    teacher = AutoModelForCausalLM.from_config(config)
    for name, weight in teacher.named_parameters():
        if "bias" not in name:
            weight.data += torch.randn_like(weight) * 0.1
    return teacher


def test_the_papers_depth_gives_the_papers_layers():
    shape = student_shape(make_teacher("llama", 49))
    assert "".join(kind[1] for kind in shape["layer_types"]) == "l" * 12 + "u" + "l" * 12 + "uppppp" * 4
    assert shape["kv_bridge"] == {"25": 12, "31": 12, "37": 12, "43": 12}


@pytest.mark.parametrize(("family", "tolerance"), [("llama", 1e-5), ("qwen2", 1e-5), ("qwen3", 0.25)])
def test_a_student_with_only_full_layers_is_its_teacher(family, tolerance):
    teacher, ids = make_teacher(family), torch.arange(20)[None]
    shape = student_shape(teacher) | {
        "layer_types": ["full_attention"] * 4,
        "kv_bridge": {},
        "global_rope_theta": 10000,
    }
    expected = teacher(ids).logits
    assert (make_student(teacher, shape)(ids).logits - expected).norm() < tolerance * expected.norm()


def test_distilling_brings_the_student_nearer_its_teacher(tmp_path):
    teacher, output, text = make_teacher("llama"), tmp_path / "student", tmp_path / "text.txt"
    teacher.save_pretrained(tmp_path / "teacher")
    copy_tokenizer(BUNDLED_MODEL, tmp_path / "teacher")
    text.write_text("Pack my box with five dozen liquor jugs. " * 40)
    options = f"--data {text} --held-out {text} --steps 12 --length 1k --batch 1 --samples 1 --scratch --json"
    overrides = "stages.0.length=64", "device=cpu", "optimizer.lr=0.01"
    done = CliRunner().invoke(
        app,
        ["convert", str(tmp_path / "teacher"), "-o", str(output), *options.split(), *overrides],
        catch_exceptions=False,
    )
    report = json.loads(done.stdout)
    assert list(report) == ["teacher", "before", "after", "scratch"]
    ids = torch.tensor([list(text.read_bytes()[:1024])])
    assert report["teacher"]["perplexity"]["value"] == pytest.approx(
        teacher(ids, labels=ids).loss.exp().item(), rel=0.02
    )

    def distance(folder):
        logits = HySparseForCausalLM.from_pretrained(folder)(ids[:, :64]).logits
        return (logits.softmax(-1) - teacher(ids[:, :64]).logits.softmax(-1)).abs().sum()

    assert distance(output) < 0.8 * min(distance(output / "undistilled"), distance(output / "scratch"))
