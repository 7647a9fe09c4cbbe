"""Making students."""

import itertools
import json
import os
import random
import subprocess
import sys
from dataclasses import astuple
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from teachers import SETTINGS, write_teacher
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

import hysparse
from hysparse.cli import app
from hysparse.conversion.conversations import common_words, converse, find_frame
from hysparse.conversion.curve import Curve
from hysparse.conversion.facts import NOT_GIVEN, make_facts
from hysparse.conversion.layout import choose_layout
from hysparse.conversion.loss import token_weights
from hysparse.conversion.material import ANSWER, CALL, REPLY, Material
from hysparse.conversion.prompts import _FOLLOW_UPS, Call, Prompt, Prompts, Turn
from hysparse.conversion.report import _has_call
from hysparse.conversion.run import convert, fitted_to_teacher
from hysparse.conversion.settings import Conversion, Shape
from hysparse.conversion.start import fit_start
from hysparse.conversion.student import Student
from hysparse.conversion.teacher import Teacher
from hysparse.conversion.texts import held_out_documents, joined_text, training_documents
from hysparse.options import BUNDLED_MODEL
from hysparse.text.documents import Document, read_documents
from hysparse.text.tokenizer import Tokenizer
from hysparse.training.loading import find_checkpoint, load_weights
from hysparse.training.recipe import make_settings

TEXT = "Pack my box with five dozen liquor jugs, and then judge my vow. " * 40
SMALL = ["device=cpu", "conversations=4", "reply_tokens=6", "model.sliding_window=16"]
SMALL += ["start_rows=3", "curve_rows=3", "context_rows=4"]


def material_of(tokenizer, documents):
    return Material(tokenizer, documents, [], find_frame(tokenizer), torch.device("cpu"))


class Watcher:
    def __init__(self, fatal=None):
        self.fatal, self.seen = fatal, []

    def advance(self, task, *_):
        self.log({"step": task})

    def log(self, entry):
        self.seen.append(entry["step"])
        if entry["step"] == self.fatal:
            raise KeyboardInterrupt


@pytest.fixture
def settings(tmp_path):
    write_teacher(tmp_path / "teacher", "smollm3", layers=4)
    (tmp_path / "text.txt").write_text(TEXT)

    def make(*overrides):
        fields = {"teacher": str(tmp_path / "teacher"), "output": str(tmp_path / "out"), "log_every": 1}
        fields |= {"data": [str(tmp_path / "text.txt")], "held_out": [], "steps": 10, "length": 64, "batch": 2}
        return fitted_to_teacher(make_settings(Conversion, fields, [*SMALL, *overrides]))

    return make


def weights(folder):
    return load_file(folder / "student.safetensors")


@pytest.mark.parametrize("seed", range(10))
def test_every_answer_was_planted_in_its_row(seed):
    tokenizer, rng = Tokenizer(BUNDLED_MODEL), random.Random(seed)
    length = rng.randint(400, 5000)
    (ids,), (kinds,) = material_of(tokenizer, [Document(Path(), text=TEXT)]).rows(rng, 0, 1, length)
    edges = (kinds == ANSWER).int().diff().nonzero()[:, 0].view(-1, 2) + 1
    assert len(ids) == length and len(edges) >= 1
    before = tokenizer.decode(ids[: edges[0, 0]].tolist())
    answers = {tokenizer.decode(ids[first:end].tolist()).strip() for first, end in edges} - {NOT_GIVEN}
    assert answers and all(name in before for each in answers for name in each.split(", "))


def test_held_out_prompts_share_no_tool_and_no_request_with_training():
    def asked(held_out):
        prompts = Prompts(random.Random(0), "ab"[held_out], held_out=held_out, words=["Vaccines"] * (not held_out))
        made = [prompts.conversation() for _ in range(300)]
        tools = {tool["function"]["description"] for each in made for tool in each.tools}
        return tools, {turn.text.lower() for each in made for turn in itertools.islice(each.later, 9)}

    (tools, turns), (other_tools, other_turns) = asked(True), asked(False)
    assert tools and not tools & other_tools
    assert [any("vaccines" in turn for turn in each) for each in (turns, other_turns)].count(True) == 1
    assert turns & other_turns <= {each.lower() for each in _FOLLOW_UPS} | {t for t in turns if t.startswith("{")}


@pytest.mark.parametrize("far", [False, True])
def test_a_call_needs_only_what_its_request_spells_out(far):
    prompts = Prompts(random.Random(0), TEXT * 3, held_out=True)
    for prompt in (prompts.tool_request(far=far) for _ in range(200)):
        (*earlier, request), (name, _, argument) = [each["content"] for each in prompt.messages], prompt.call
        assert argument in request and not argument.startswith("the ")
        assert name in [tool["function"]["name"] for tool in prompt.tools]
        assert (len("".join(earlier)) > 4000) == far


@pytest.mark.parametrize(
    ("offered", "text", "function", "counted"),
    [
        (True, "", {"name": "walk", "arguments": '{"road": "High Street"}'}, True),
        (True, "", {"name": "run", "arguments": '{"road": "high street"}'}, False),
        (True, "", {"name": "walk", "arguments": '{"road": "low street"}'}, False),
        (True, "I would walk down high street.", None, False),
        (False, '<tool_call>\n{"name": "run"', None, True),
        (False, '{"name": "run", "parameters": {}}', None, True),
        (False, "I have no tool to call.", None, False),
    ],
)
def test_which_replies_count_as_calls(offered, text, function, counted):
    request = Prompt([], [{"type": "function"}] * offered, Call("walk", "road", "high street"))
    assert _has_call(request, hysparse.Output(text, tool_calls=[{"function": function}] * bool(function))) == counted


@pytest.mark.parametrize("seed", range(5))
def test_a_chain_is_answered_in_the_order_of_its_links(seed):
    chains = [fact for fact in make_facts(random.Random(seed), 100, ["north", "south"]) if len(fact.statements) > 1]
    assert chains
    for (first, *links), names in ((fact.statements, fact.value.split(", ")) for fact in chains):
        assert names[0] in first
        assert all(
            old in link and new in link for link, (old, new) in zip(links, itertools.pairwise(names), strict=True)
        )


def test_a_conversation_is_what_the_template_makes_of_its_turns(monkeypatch):
    monkeypatch.setattr("hysparse.conversion.conversations.AT_ONCE", 2)
    scripts = [["Name a colour.", "And another?", "Thanks."], ["Hello."], ["What is 2 + 2?", "Why?"]]
    prompts = [Prompt([{"role": "user", "content": first}], [], later=map(Turn, later)) for first, *later in scripts]
    with hysparse.Engine("HuggingFaceTB/SmolLM2-135M-Instruct", device="cpu") as engine:
        rows = sorted(converse(engine, prompts, 4096, 5, None), key=lambda row: len(row.ids))
        for row, script in zip(rows, sorted(scripts, key=len), strict=True):
            messages = []
            for turn in script:
                messages.append({"role": "user", "content": turn})
                ids, reply = engine.encode(messages), engine.generate(messages, max_tokens=5, temperature=0)
                messages.append({"role": "assistant", "content": reply.text})
            assert row.ids == [*ids, *(token.id for token in reply.tokens)]
            assert engine.tokenizer.decode(row.replies()) == "".join(each["content"] for each in messages[1::2])
        (endless,) = converse(
            engine, [prompts[0]._replace(later=itertools.repeat(Turn("Go.", Call("walk", "road", "x"))))], 99, 5, 0
        )
        assert len(endless.ids) == len(endless.kinds) == 99
        call = engine.tokenizer.decode([token for token, kind in zip(*astuple(endless), strict=True) if kind == CALL])
        assert call.startswith('<tool_call>\n{"name": "walk", "arguments": {"road')
        words = common_words(engine.tokenizer)
    assert "government" in words and "ishment" not in words


def test_a_short_reply_counts_for_much_and_its_first_token_most():
    kinds = torch.tensor([0] * 9 + [REPLY] * 20 + [0] * 71 + [REPLY] * 400 + [ANSWER] * 2 + [0] * 498)
    added = token_weights(kinds, 0.3) - 1e-3
    assert added[8:28].sum() > added[99:499].sum() / 2 and (added[8] / added[9]).item() == pytest.approx(2)
    assert added[499:501].tolist() == pytest.approx([0.2, 0.1]) and added.sum().item() == pytest.approx(0.6, rel=1e-4)


def test_the_tokens_of_a_call_count_alike_and_only_they():
    added = token_weights(torch.tensor([0] * 50 + [CALL] * 10 + [0] * 40), 0.48) - 0.01
    assert added.tolist() == pytest.approx([0] * 49 + [0.01] * 10 + [0] * 41, abs=1e-7)


def test_smollm3_keeps_its_last_seven_unrotated_layers(tmp_path):
    teacher = Teacher(write_teacher(tmp_path, "smollm3", layers=36, no_rope_layer_interval=4))
    layout = choose_layout(teacher, Shape(), None)
    assert (layout.source_layer, layout.global_layers) == (11, [*range(11, 36, 4)])
    assert choose_layout(teacher, Shape(source_layer=14), None).global_layers == [*range(15, 36, 4)]
    for shape in Shape(global_layers=[36]), Shape(source_layer=4, global_layers=[4]), Shape(source_layer=36):
        with pytest.raises(hysparse.Error, match="layers"):
            choose_layout(teacher, shape, None)


def test_a_real_teacher_keeps_the_layers_that_look_up_and_most_of_its_perplexity(checkout):
    folder = find_checkpoint("HuggingFaceTB/SmolLM2-135M-Instruct")
    teacher, rng = Teacher(AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)), random.Random(0)
    data, held_out = (
        material_of(Tokenizer(folder), read_documents(checkout / name)) for name in ("LICENSE", "examples/agent.py")
    )
    rows = data.rows(rng, 0, 3, 384)
    layout = choose_layout(teacher, Shape(sliding_window=128), rows)
    assert {17, 18, 23} <= set(layout.global_layers)
    student = Student(teacher, layout)
    list(fit_start(student, rows.ids, data.first_tokens(rng, 16)))
    curve = Curve(teacher, held_out.rows(rng, 1, 1, 256), held_out.haystacks(rng, 0, 256))
    assert curve.of_student(student)["perplexity"] < 2 * curve.of_teacher()["perplexity"]
    assert 0 < sorted(curve.attention_errors(student))[15] < 0.2


@pytest.mark.parametrize("family", SETTINGS)
def test_training_brings_the_student_nearer(settings, tmp_path, family):
    model = write_teacher(tmp_path / "teacher", family, layers=3)
    convert(settings("steps=24", "answer_weight=0", "conversations=0", "curve_rows=0", "context_rows=1"), Watcher())
    ids = list(TEXT.encode()[:64])
    taught = model(torch.tensor([ids])).logits[0].log_softmax(-1)[range(63), ids[1:]]

    def distance(folder):
        with hysparse.Engine(folder, device="cpu", threads=1, memory=64 << 20) as engine:
            scored = engine.generate(ids, max_tokens=0, prompt_logprobs=True).prompt_logprobs
        return (torch.tensor([each.logprob for each in scored]) - taught).square().sum()

    assert distance(tmp_path / "out") < distance(tmp_path / "out/undistilled")


@pytest.mark.parametrize("fatal", ["Writing conversations", "Fitting the start", 1, 5])
def test_a_killed_run_ends_as_an_unbroken_one(settings, tmp_path, fatal):
    convert(settings(f"output={tmp_path / 'unbroken'}"), Watcher())
    with pytest.raises(KeyboardInterrupt):
        convert(settings("save_every=2"), Watcher(fatal))
    watcher = Watcher()
    log = convert(settings("recompute=true"), watcher)
    assert watcher.seen[0] == (0 if fatal == 1 else fatal)
    torch.testing.assert_close(weights(tmp_path / "out"), weights(tmp_path / "unbroken"), rtol=0, atol=0)
    assert [entry["step"] for entry in log] == [*range(11)]
    assert convert(settings(), None) == log


@pytest.mark.parametrize("family", ["qwen3", "smollm3"])
def test_a_teacher_in_bf16_as_on_a_gpu_teaches_the_same(settings, tmp_path, monkeypatch, family):
    write_teacher(tmp_path / "teacher", family, layers=4)
    layout = "model.global_layers=[1, 3]"
    wide = convert(settings(layout, f"output={tmp_path / 'f32'}"), Watcher())
    monkeypatch.setattr("hysparse.conversion.run.load_weights", lambda folder, _: load_weights(folder, torch.bfloat16))
    narrow = convert(settings(layout), Watcher())
    assert [entry["loss"] for entry in narrow[1:]] == pytest.approx([entry["loss"] for entry in wide[1:]], rel=0.1)


def test_the_default_texts_are_there_and_apart(settings):
    defaults = settings("data=[]")
    training, held_out = joined_text(training_documents(defaults)), joined_text(held_out_documents(defaults))
    assert len(training) > 3e6 and len(held_out) > 3e5
    assert not any(held_out[start : start + 200] in training for start in range(0, 300_000, 10_000))


def test_nothing_is_overwritten(settings, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        convert(settings(), Watcher(3))
    with pytest.raises(hysparse.Error, match=r"other settings \(model\)"):
        convert(settings("model.rank=4"), Watcher())
    with pytest.raises(hysparse.Error, match="holds no run to resume"):
        convert(settings(f"output={tmp_path / 'teacher'}"), Watcher())
    (tmp_path / "text.txt").write_text("Other text.")
    with pytest.raises(hysparse.Error, match="the data has changed"):
        convert(settings(), Watcher())


def test_two_processes_do_what_one_does(settings, tmp_path):
    alone = convert(settings(f"output={tmp_path / 'alone'}", f"held_out=[{tmp_path / 'text.txt'}]"), Watcher())
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = ["--nproc-per-node=2", "-m", "hysparse", "convert", "teacher", "-o", "out", "log_every=1", *SMALL]
    options = ["--data=text.txt", "--held-out=text.txt", "--steps=10", "--length=64", "--batch=2", "--samples=0"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(
        [*torchrun, *command, *options], capture_output=True, text=True, cwd=tmp_path, env=environment
    )
    assert done.returncode == 0, done.stderr
    log = json.loads((tmp_path / "out/conversion.json").read_bytes())["log"]
    assert [entry["loss"] for entry in log[1:]] == pytest.approx([entry["loss"] for entry in alone[1:]], rel=1e-3)


def test_the_report_sets_the_student_beside_its_teacher(tmp_path):
    model, text = write_teacher(tmp_path / "teacher", "llama", layers=5), tmp_path / "text.txt"
    text.write_text(TEXT)
    options = f"--data {text} --held-out {text} --steps 1 --length 512 --batch 1 --samples 1 --lengths 1k,2k".split()
    command = ["convert", str(tmp_path / "teacher"), "-o", str(tmp_path / "out"), *options, *SMALL]
    table = CliRunner().invoke(app, command, catch_exceptions=False)
    assert "multikey-1 at 2k" in table.stdout and "At 2k, the teacher ran with YaRN" in table.stderr
    report = json.loads(CliRunner().invoke(app, [*command, "--json"], catch_exceptions=False).stdout)
    assert report == json.loads((tmp_path / "out/report.json").read_bytes())
    teacher, before, after = report.values()
    ids = torch.tensor([list(TEXT.encode()[:512])])
    assert teacher["perplexity"]["value"] == pytest.approx(model(ids, labels=ids).loss.exp().item(), rel=0.02)
    assert teacher["agreement"] == 100 and before["perplexity"] != after["perplexity"]
    assert [entry["tokens"] for entry in after["curve"]] == [0, 512]
    assert after["long"][1]["edit_recomputed"] < 10 < 45 < teacher["long"][1]["edit_recomputed"]
    assert after["long"][1]["cache_bytes"] < 0.25 * teacher["long"][1]["cache_bytes"]


def test_held_out_conversations_are_scored_as_eval_scores_them(tmp_path):
    write_teacher(tmp_path / "teacher", "llama", layers=3)
    chats, turns = tmp_path / "chats.jsonl", [{"role": role, "content": TEXT[:99]} for role in ("user", "assistant")]
    chats.write_text(json.dumps({"messages": turns}))
    options = f"--data {chats} --held-out {chats} --steps 0 --length 512 --samples 1 --lengths= --json".split()
    arguments = ["convert", str(tmp_path / "teacher"), "-o", str(tmp_path / "out"), *options, *SMALL]
    report = json.loads(CliRunner().invoke(app, arguments, catch_exceptions=False).stdout)
    with hysparse.Engine(tmp_path / "teacher", device="cpu") as engine:
        scored = engine.generate(
            engine.tokenizer.encode_chat(turns, add_generation_prompt=False), max_tokens=0, prompt_logprobs=True
        )
    logprobs = torch.tensor([each.logprob for each in scored.prompt_logprobs])
    assert report["teacher"]["perplexity"]["value"] == pytest.approx((-logprobs.mean()).exp().item(), rel=1e-3)
