import json
import re
import socket
import subprocess
import time

import pytest

from hysparse import Engine, Error
from hysparse.evals.journal import Journal, kept_until_finished
from hysparse.evals.models import LocalModel
from hysparse.evals.remote import RemoteModel
from hysparse.evals.run import check_data, select_tasks
from hysparse.options import BUNDLED_MODEL

NEEDLES = ["--task", "ruler-style/single-2", "--lengths", 512, "--samples", 5]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="module")
def url(command):
    arguments = [command.program, "serve", "--port", "0", "--api-key", "test-key", "--device", "cpu"]
    arguments += ["--model", "needle-4m"]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as server:
        try:
            yield next(found[1] for line in server.stdout if (found := re.search(r"Listening on (\S+)", line)))
        finally:
            server.kill()


def test_table_and_heat_map(command, tmp_path):
    lines = command.output("eval", *NEEDLES, "--plot", tmp_path / "map.svg").splitlines()
    assert any(re.match(r"ruler-style/single-2 +512 +100.0 +56.6 to 100.0 +5 ", line) for line in lines)
    assert "not those of the benchmarks" in lines[-1]
    assert all(label in (tmp_path / "map.svg").read_text() for label in ("ruler-style/single-2", "80-100%", "512"))


def test_a_url_gives_the_engines_results(command, url, tmp_path):
    (tmp_path / "text.txt").write_text("A few words to score, and a few more. " * 20)
    tasks = [*NEEDLES, "--task", "perplexity", "--data", tmp_path / "text.txt"]
    local = command.json("eval", *tasks)["results"]
    remote = command.json("eval", *tasks, "--url", url, "--api-key", "test-key", "--tokenizer", BUNDLED_MODEL)[
        "results"
    ]
    assert remote[0] == local[0]
    assert remote[1]["value"] == pytest.approx(local[1]["value"], rel=1e-4)
    assert remote[1]["scored_tokens"] == 760 - 2


def test_a_url_needs_no_tokenizer_for_questions(command, url):
    (row,) = command.json("eval", *NEEDLES, "--url", f"{url}/v1/", "--api-key", "test-key")["results"]
    assert row["value"] == 100
    assert 350 < row["mean_prompt_tokens"] <= 512 - 128


def test_a_servers_failure_is_one_line(url):
    with pytest.raises(Error, match="answered 401"):
        RemoteModel(url, None, "wrong", None)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(Error, match="did not answer"):
            RemoteModel(f"http://127.0.0.1:{deaf.getsockname()[1]}", None, None, None)


def test_a_killed_run_resumes(command, cache, tmp_path):
    arguments = ["eval", "--model", "needle-4m", *NEEDLES, "--parallel", 1]
    with subprocess.Popen([command.program, *map(str, arguments), "--samples", "1000"]) as process:
        while process.poll() is None and sum(path.read_bytes().count(b"\n") for path in cache.rglob("*.jsonl")) < 2:
            time.sleep(0.01)
        process.kill()
    # A changed score shows that the first sample is not run again. The second line is as a kill may leave it.
    (left,), named = cache.rglob("*.jsonl"), tmp_path / "named.jsonl"
    first, second, *_ = left.read_text().splitlines(keepends=True)
    for path, option in ((left, []), (named, ["--journal", named])):
        path.write_text(first.replace('"total": 1.0', '"total": 0.5') + second[:40])
        (row,) = command.json(*arguments, *option)["results"]
        assert row["by_depth"] == [50, 100, 100, 100, 100]
    assert not left.exists()
    assert len({json.loads(line)["key"] for line in named.read_text().splitlines()}) == 5


def test_a_run_needs_no_cache_folder(cache):
    cache.touch()
    notes = []
    with kept_until_finished("run", notes.append) as journal:
        assert len(journal) == 0
    assert "cannot resume without --journal" in notes[0]


def test_other_weights_or_settings_do_not_resume(model_copy):
    def identity(**options):
        with Engine(model_copy, device="cpu", **options) as engine:
            return LocalModel(engine).identity

    first = identity()
    assert identity(threads=1) == first != identity(quantize="int8")
    (model_copy / "model.safetensors").touch()
    assert identity() != first


@pytest.mark.parametrize("content", [b'{"text": "mine"}\n', b"notes with no line end"])
def test_another_file_is_not_taken_for_a_journal(tmp_path, content):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(Error, match="line 1: not a line of an evaluation's journal"):
        Journal(tmp_path / "file")
    assert (tmp_path / "file").read_bytes() == content


@pytest.mark.parametrize(
    ("task", "hint"),
    [("mrcr", "mrcr-style gen"), ("ruler-v2", "ruler-style gen"), ("mrcr-style/3", "mrcr-style/2-needle")],
)
def test_a_task_that_cannot_run_points_to_one_that_can(task, hint):
    with pytest.raises(Error, match=hint):
        check_data(select_tasks([task]), [])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--task", "ruler-style", "--lengths", "64M"], "exceeds needle-4m's context"),
        (["--task", "ruler-style", "--url", "unused", "--kv-dtype", "fp8"], "--kv-dtype sets up the engine"),
    ],
)
def test_refusals(command, arguments, message):
    assert message in command.refusal("eval", *arguments)
