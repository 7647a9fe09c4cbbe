"""Students in the engine, against PyTorch."""

import json
import random
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from teachers import SETTINGS, write_teacher
from transformers import AutoModelForCausalLM

import hysparse
from hysparse import _native
from hysparse.checkpoint import state_limits
from hysparse.conversion.layout import Layout
from hysparse.conversion.student import Student
from hysparse.conversion.teacher import Teacher
from hysparse.evals.models import LocalModel
from hysparse.options import BUNDLED_STUDENT, DEFAULT_MODEL

PROMPT = random.Random(0).choices(range(96), k=400)
LAYOUT = Layout(sliding_window=8, source_layer=1, global_layers=[2, 4, 5], rank=3)
SMALL = {"device": "cpu", "threads": 1, "memory": 64 << 20}
DEVICES = [({"device": "cpu"}, 1e-3), ({"device": "reference"}, 1e-3)]
if torch.cuda.is_available():
    DEVICES += [({"device": "cuda", "dtype": "f32", "memory": 1 << 30}, 1e-3), ({"device": "cuda"}, 0.2)]


@torch.no_grad()
def write_student(folder, model, teacher_folder, layout=LAYOUT):
    """Its matrices lie on a grid that both INT8 and FP8 hold exactly."""
    student = Student(Teacher(model), layout)
    for name, tensor in student.state_dict().items():
        tensor += 0.1 * torch.randn_like(tensor)
        if tensor.ndim > 1:
            highest = 127 if name.endswith(("key.weight", "value.weight")) else 7
            codes = torch.randint_like(tensor, -highest, highest + 1)
            codes[:, 0] = highest
            tensor.copy_(codes / highest * 0.3 * torch.rand(len(tensor), 1))
    student.save(folder, str(teacher_folder), None, 1 << 17)
    return student


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("students")
    layout = Layout(sliding_window=8, source_layer=1, global_layers=[1, 2, 5], rank=3)  # each kind of layer
    write_student(folder / "student", write_teacher(folder / "teacher", "smollm3"), folder / "teacher", layout)
    return folder


@torch.no_grad()
def expected(student, ids):
    rows = student.teacher.logits(student(torch.tensor([ids])))[0].log_softmax(-1)
    return [rows[row, token].item() for row, token in enumerate(ids[1:])]


def scored(model, **options):
    with hysparse.Engine(model, **SMALL | options) as engine:
        return [each.logprob for each in engine.generate(PROMPT, max_tokens=0, prompt_logprobs=True).prompt_logprobs]


def reply(engine, ids):
    output = engine.generate(ids, max_tokens=12, temperature=0, ignore_eos=True)
    return [token.id for token in output.tokens], [token.logprob for token in output.tokens], output.usage


@pytest.mark.parametrize("family", SETTINGS)
def test_a_teacher_taken_apart_is_that_of_transformers(tmp_path, family):
    model, ids = write_teacher(tmp_path, family), torch.tensor([PROMPT])
    teacher = Teacher(model)
    torch.testing.assert_close(teacher.logits(teacher(ids)), model(ids).logits, rtol=0, atol=1e-4)


@pytest.mark.parametrize(("device", "tolerance"), DEVICES)
@pytest.mark.parametrize("family", SETTINGS)
def test_the_engine_computes_what_pytorch_does(tmp_path, family, device, tolerance):
    student = write_student(tmp_path / "student", write_teacher(tmp_path / "teacher", family), tmp_path / "teacher")
    assert scored(tmp_path / "student", **device) == pytest.approx(expected(student, PROMPT), abs=tolerance)
    with hysparse.Engine(tmp_path / "student", **SMALL | device, chunk_size=37) as engine:
        ids, logprobs, _ = reply(engine, PROMPT)
    assert logprobs == pytest.approx(expected(student, PROMPT + ids)[-12:], abs=tolerance)


@pytest.mark.parametrize(("device", "tolerance"), DEVICES)
@torch.no_grad()
def test_eight_bits_and_a_teacher_in_bf16_only_round(tmp_path, device, tolerance):
    model = write_teacher(tmp_path / "teacher", "smollm3", head_dim=64, hidden_size=64)
    model.bfloat16().save_pretrained(tmp_path / "teacher")
    student = Student(Teacher(model.float()), Layout(8, 1, [1, 2, 5], 4))
    for tensor in student.parameters():
        tensor += 0.03 * torch.randn_like(tensor)
    student.save(tmp_path / "student", str(tmp_path / "teacher"), None, 1 << 17)
    errors = torch.tensor(scored(tmp_path / "student", **device)) - torch.tensor(expected(student, PROMPT))
    assert errors.abs().mean() < 0.01 + tolerance / 10


@torch.no_grad()
def test_a_context_is_text_far_before_the_row(tmp_path):
    student = write_student(tmp_path, write_teacher(tmp_path, "smollm3"), tmp_path, Layout(8, 1, [1, 2, 5], 3))
    ids = torch.tensor([PROMPT])
    # With the source of all earlier rows, only the windows are missing, and they fill within their reach.
    late = student(ids[:, 200:], student.source(ids)[:, :200])[:, -50:]
    whole, alone = student(ids)[:, -50:], student(ids[:, 200:])[:, -50:]
    assert (late - whole).norm() < 0.2 * (alone - whole).norm()


@pytest.mark.parametrize("seed", range(8))
def test_any_layout_has_linear_prefill_and_reuses_exactly_after_an_edit(tmp_path, seed):
    rng = random.Random(seed)
    family, source = rng.choice(list(SETTINGS)), rng.randrange(5)
    model = write_teacher(tmp_path / "teacher", family, seed=seed)
    possible = range(source + Teacher(model).layers[source].rotates, 6)
    layout = Layout(rng.randint(1, 12), source, sorted({*rng.choices(possible, k=3)}), rng.randint(1, 4))
    student = write_student(tmp_path / "student", model, tmp_path / "teacher", layout)
    cut = rng.randrange(5, 100)
    edited = PROMPT[:cut] + rng.choices(range(96), k=rng.randrange(9)) + PROMPT[cut + 20 :]
    with hysparse.Engine(tmp_path / "student", **SMALL) as engine:
        assert engine.info.reuse.name == "full"
        reply(engine, PROMPT)
        ids, logprobs, usage = reply(engine, edited)
        options = engine.options.to_native(engine.folder)
    assert usage.cached_tokens > 250
    assert logprobs == pytest.approx(expected(student, edited + ids)[-12:], abs=1e-3)
    short, long = (_native.estimate_cost(options, length).model.demand_flops for length in (1 << 16, 1 << 17))
    assert long <= 2 * short


def test_it_runs_on_another_copy_of_its_teacher(made, tmp_path, command):
    command.output("quantize", made / "teacher", "--to", "int8", "-o", tmp_path / "int8", "--text-tokens", 0)
    quantised, exact = scored(tmp_path / "int8", student=made / "student"), scored(made / "student")
    assert quantised == pytest.approx(exact, abs=0.1)
    assert scored(made / "student", quantize="int8") == pytest.approx(exact, abs=0.1)
    assert scored(made / "teacher") != pytest.approx(exact, abs=0.1)


def test_it_runs_on_a_gguf_of_its_teacher(checkout, tmp_path):
    file = checkout / "tests/data/gguf/qwen3.gguf"
    model = AutoModelForCausalLM.from_pretrained(file.parent, gguf_file=file.name, head_dim=16, dtype=torch.float32)
    student = write_student(tmp_path, model, "elsewhere", Layout(8, 0, [1], 2))
    with hysparse.Engine(file, student=tmp_path, **SMALL) as engine:
        ids, logprobs, _ = reply(engine, PROMPT)
    assert logprobs == pytest.approx(expected(student, PROMPT + ids)[-12:], abs=1e-3)


def test_a_stored_student_of_version_1_computes_what_it_did(checkout):
    folder = checkout / "tests/data/students/version-1"
    stored = json.loads((folder / "expected.json").read_bytes())  # by PyTorch
    with hysparse.Engine(checkout / "tests/data/families/smollm3", student=folder, **SMALL) as engine:
        output = engine.generate(stored["ids"], max_tokens=0, prompt_logprobs=True)
    assert [each.logprob for each in output.prompt_logprobs] == pytest.approx(stored["logprobs"], abs=1e-3)


def test_a_prefill_worker_makes_its_entries(made):
    with hysparse.Engine(made / "student", accept_pages=True, reuse="off", **SMALL) as engine:
        worker = _native.Prefiller(engine.options.to_native(engine.folder))
        assert worker.weight_bytes < engine.info.weight_bytes / 2
        stream = engine.stream(PROMPT, max_tokens=1, temperature=0, awaits_pages=True)
        worker.begin(engine.encode(PROMPT), stream.missing(60)[0].start)
        while pages := worker.next():
            stream.supply(pages.positions.first, bytes(pages.data))
        assert stream.result().tokens[0].logprob == pytest.approx(reply(engine, PROMPT)[1][0], abs=1e-4)


def test_neither_saved_contexts_nor_a_journal_take_it_for_its_teacher(made, tmp_path):
    cached, identities = [], []
    for name in "teacher", "student", "student":
        with hysparse.Engine(made / name, cache_dir=tmp_path, **SMALL) as engine:
            cached.append(reply(engine, PROMPT)[2].cached_tokens > 0)
            identities.append(LocalModel(engine).identity)
    assert cached == [False, False, True]
    assert identities[0] != identities[1] == identities[2]


def test_cost_counts_its_cache(made, command):
    teacher, student = (command.json("cost", made / name, "--context", "64k") for name in ("teacher", "student"))
    assert student["cache_bytes"] == pytest.approx(teacher["cache_bytes"] / 2, rel=0.01)


def test_the_bundled_student_is_found_by_name_and_fits_its_teacher(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    teacher, named, laid_on = (
        command.json("cost", *model, "--context", "128k")
        for model in ([DEFAULT_MODEL], [BUNDLED_STUDENT.name], [DEFAULT_MODEL, "--student", BUNDLED_STUDENT.name])
    )
    assert named["cache_bytes"] == laid_on["cache_bytes"] < teacher["cache_bytes"] / 5
    assert named["prefill_flops"]["demand"] < teacher["prefill_flops"]["demand"] / 5
    assert sum(each.stat().st_size for each in BUNDLED_STUDENT.iterdir()) < 30e6


def test_the_bundled_student_has_the_tensors_that_its_layout_needs(tmp_path):
    settings = json.loads((BUNDLED_STUDENT / "student.json").read_bytes())
    layout = Layout(8, settings["source_layer"], settings["global_layers"], 1)
    write_student(tmp_path, write_teacher(tmp_path, "smollm3", layers=36, no_rope_layer_interval=4), tmp_path, layout)
    small, bundled = (load_file(each / "student.safetensors") for each in (tmp_path, BUNDLED_STUDENT))
    assert {name: each.dtype for name, each in small.items()} == {name: each.dtype for name, each in bundled.items()}
    assert all(each.float().isfinite().all() for each in bundled.values())


def test_a_folder_of_the_users_comes_before_the_bundled_student(made, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    state_limits(hysparse.EngineOptions(student=Path(BUNDLED_STUDENT.name)))
    assert "more perplexity than its teacher" in caplog.text
    caplog.clear()
    shutil.copytree(made / "student", BUNDLED_STUDENT.name)
    assert scored(BUNDLED_STUDENT.name) == scored(made / "student") and not caplog.text


def test_commands_that_rewrite_weights_do_not_take_it_for_its_teacher(made, tmp_path, refusal):
    assert "is a student" in refusal("quantize", made / "student", "--to", "int8", "-o", tmp_path / "new")
    assert "is a student" in refusal("convert", made / "student", "-o", tmp_path / "new")


@pytest.mark.parametrize("other", [{"seed": 1}, {"layers": 7}, {"hidden_size": 64}])
def test_another_teacher_is_refused(made, tmp_path, other):
    write_teacher(tmp_path, "smollm3", **other)
    with pytest.raises(hysparse.Error, match=r"is a student of .*teacher, and the model's weights are not"):
        scored(tmp_path, student=made / "student")


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({"version": 2}, {}, "needs a newer hysparse"),
        ({"global_layers": [0]}, {}, "global_layers"),
        ({"source_layer": 6}, {}, "source_layer"),
        ({"global_layers": [1, 2, 4, 5]}, {}, "layers.4.self_attn.* is missing"),
        ({"teacher": "/nowhere/teacher"}, {}, "is no longer in /nowhere/teacher: give it as --model, with --student"),
        ({"teacher": 7}, {}, "names no teacher"),
        ({}, {"revision": "main"}, "takes neither"),
        ({}, {"rope_scaling": '{"rope_type": "linear", "factor": 2}'}, "takes no RoPE scaling"),
    ],
)
def test_refusals(made, tmp_path, settings, options, message):
    folder = shutil.copytree(made / "student", tmp_path / "student")
    (folder / "student.json").write_text(json.dumps(json.loads((folder / "student.json").read_bytes()) | settings))
    with pytest.raises(hysparse.Error, match=message):
        scored(folder, **options)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("0.self_attn.o_proj.lora_A.weight", "lacks its other half"),
        ("5.self_attn.bridge_k_proj.weight", "bridge_k_proj.weight is missing"),
        ("5.self_attn.bridge_k_proj.weight_scale", "bridge_k_proj.weight_scale is missing"),
    ],
)
def test_a_missing_tensor_is_refused(made, tmp_path, name, message):
    file = shutil.copytree(made / "student", tmp_path / "student") / "student.safetensors"
    tensors = {key: tensor.clone() for key, tensor in load_file(file).items() if name not in key}
    save_file(tensors, file)
    with pytest.raises(hysparse.Error, match=message):
        scored(file.parent)
