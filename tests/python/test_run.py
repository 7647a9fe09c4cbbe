"""`hysparse run`."""

import gzip
import json
import os
import signal
import subprocess
import time
from pathlib import Path

import pytest

FACT = "The port for billing is 48213."
RUN = ["run", "--model", "needle-4m"]
QUESTION = "What is the port for billing?"
NOTES = f"import os\n{FACT}\nThe port for search is 9207.\ncafé <|end|>\n"
CASES = sorted((Path(__file__).parents[1] / "data/cases").iterdir())


def test_the_answer_is_alone_on_standard_output(command):
    done = command("run", "--file", "-", QUESTION, stdin=NOTES.encode())
    assert (done.returncode, done.stdout) == (0, FACT + "\n")
    assert all(limit in done.stderr for limit in ("demonstration", "one form of sentence", "ASCII", "at a dot"))
    assert f"Read {len(NOTES.encode()) + 1 + len(QUESTION) + 3} tokens" in done.stderr


def test_it_runs_under_a_limit_on_addresses(command):
    limited = ["prlimit", f"--as={3 << 30}", command.program, *RUN, "--device", "cpu", "--threads", "1"]
    done = subprocess.run([*limited, "--file", "-", QUESTION], input=NOTES, capture_output=True, text=True, timeout=300)
    assert done.stdout == FACT + "\n", done.stderr


def test_an_empty_or_binary_file_gets_a_warning_and_a_compressed_one_is_refused(command, tmp_path):
    (tmp_path / "log.tar").write_bytes(NOTES.encode() + bytes(100))
    done = command("run", "--file", tmp_path / "log.tar", "--file", "-", "--max-tokens", 1, QUESTION)
    assert done.returncode == 0 and "log.tar has NUL bytes" in done.stderr and "- is empty" in done.stderr
    assert "compressed" in command.refusal("run", "--file", "-", QUESTION, stdin=gzip.compress(NOTES.encode()))


def test_json_has_the_documented_fields(command):
    report = command.json("run", "--logprobs", 2, stdin=(NOTES + QUESTION).encode())
    assert report.pop("timing").keys() == {"prefill_s", "decode_s"}
    assert report.pop("cache_bytes") > 0
    assert [[each.keys() for each in top] for top in report.pop("top_logprobs")] == [[{"id", "logprob"}] * 2] * 31
    assert report == {
        "text": FACT,
        "tokens": [*FACT.encode(), 258],
        "prompt_logprobs": None,
        "finish_reason": "stop",
        "usage": {
            "prompt_tokens": len((NOTES + QUESTION).encode()) + 3,
            "completion_tokens": 31,
            "cached_tokens": 0,
            "spliced_tokens": 0,
        },
    }


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\n"), ("utf-8", "\r\n"), ("utf-16", "\r\n")])
def test_byte_order_marks_and_line_ends_change_nothing(command, tmp_path, encoding, newline):
    path = tmp_path / "notes.txt"
    path.write_text(NOTES, encoding, newline=newline)
    report = command.json("run", "--file", path, "--file", path, QUESTION)
    assert report["text"] == FACT
    assert report["usage"]["prompt_tokens"] == len(f"{NOTES}\n{NOTES}\n{QUESTION}".encode()) + 3


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_cases_agree_with_float64(command, case):
    expected = json.loads((case / "expected.json").read_text())[-1]
    arguments = ["--model", case, "--tokens", "-", "--dtype", "f32", "--max-tokens", 6, "--logprobs", 5]
    report = command.json("run", *arguments, "--prompt-logprobs", stdin=json.dumps(expected["prompt"]).encode())
    assert report["tokens"] == expected["tokens"]
    assert report["prompt_logprobs"] == pytest.approx(expected["prompt_logprobs"], abs=1e-4)
    for ours, theirs in zip(report["top_logprobs"], expected["top_logprobs"], strict=True):
        assert ours == [pytest.approx(each, abs=1e-4) for each in theirs]


@pytest.mark.parametrize(
    "options", ["--device reference --prefill all", "--kv-dtype fp8 --prefill exit", "--quantize int8 --threads 1"]
)
def test_engine_options_keep_the_answer(command, options):
    assert command.output("run", f"{FACT}\n{QUESTION}", *options.split()) == FACT + "\n"


def test_a_cache_folder_serves_the_next_run(command, tmp_path):
    text = (NOTES * 40).encode()
    runs = [command.json("run", "--file", "-", QUESTION, "--cache-dir", tmp_path, stdin=text) for _ in range(2)]
    assert [run["text"] for run in runs] == [FACT, FACT]
    assert runs[0]["usage"]["cached_tokens"] == 0
    assert runs[1]["usage"]["cached_tokens"] > 0.8 * len(text)


@pytest.mark.parametrize(
    ("arguments", "text", "cause"),
    [
        (["--file", "absent.log"], "", "absent.log"),
        (["--file", "/"], "", "directory"),
        (["hi", "--model", "/absent/model"], "", "/absent/model"),
        (["hi", "--model", CASES[0]], "", "tokenizer.json"),
        (["hi", "--device", "tpu"], "", "tpu"),
        (["hi", "--memory", "lots"], "", "lots"),
        (["hi", "--temperature", "-1"], "", "temperature"),
        (["hi", "--rope-scaling", "{"], "", "JSON"),
        (["--tokens", "input"], "[1, 2", "JSON"),
        (["--tokens", "input"], "[1, true]", "whole numbers"),
        (["--tokens", "input"], "[1, 264]", "264"),
        (["--tokens", "input", "hi"], "[1]", "--tokens"),
        (["--file", "input", "--max-context", "64"], "a" * 100, "too long"),
        (["--file", "input", "--max-context", "64k"], "a" * 500_000, "too long"),
        (["--file", "input", "--memory", "10MB"], "a" * 100_000, "memory"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_input_gets_one_line(refusal, monkeypatch, tmp_path, arguments, text, cause):
    monkeypatch.chdir(tmp_path)
    Path("input").write_text(text, encoding="utf-8")
    assert cause in refusal("run", *arguments)


def test_empty_standard_input_gets_one_line(command):
    assert "nothing to read" in command.refusal("run")


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json", "tokenizer_config.json"])
def test_a_cut_off_file_is_named(command, model_copy, name):
    os.truncate(model_copy / name, (model_copy / name).stat().st_size // 2)
    assert name in command.refusal("run", "hi", "--model", model_copy)


def test_ctrl_c_stops_a_long_prefill(command, tmp_path):
    (tmp_path / "long.txt").write_text("a b c d " * 60_000)
    arguments = [command.program, *RUN, "--file", tmp_path / "long.txt", "--device", "cpu", "--prefill", "all"]
    foreground = ["env", "--default-signal=INT"]  # tests that run as a background job inherit an ignored Ctrl-C
    with subprocess.Popen([*foreground, *arguments], stderr=subprocess.PIPE, stdout=subprocess.DEVNULL) as process:
        try:
            assert b"demonstration" in process.stderr.readline()  # follows loading
            time.sleep(1)
            process.send_signal(signal.SIGINT)
            assert process.wait(timeout=60) == 130  # the whole prefill would take hours
            assert process.stderr.read() == b""
        finally:
            process.kill()
