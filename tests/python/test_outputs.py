"""No command writes over an input, or over a file that it did not make."""

import fcntl
import os
from pathlib import Path

import pytest

from hysparse import Error
from hysparse.cli.outputs import check_output, seal

DATA = '{"text": "The key for a is 7."}\n' * 200


@pytest.mark.parametrize(
    ("arguments", "victim"),
    [
        ("calibrate --data a.jsonl -o a.jsonl", "a.jsonl"),
        ("calibrate --data a.jsonl -o link", "a.jsonl"),
        ("calibrate --data a.jsonl -o mine.yaml", "mine.yaml"),
        ("calibrate --data a.jsonl --from mine.yaml -o mine.yaml", "mine.yaml"),
        ("calibrate --data a.jsonl -o new.yaml", "new.report.md"),
        ("calibrate --data a.jsonl -o new.yaml", "new.predictor.safetensors"),
        ("calibrate --data a.jsonl -o new.yaml --plot mine.png", "mine.png"),
        ("run --file a.jsonl --trace a.jsonl", "a.jsonl"),
        ("run --file a.jsonl --trace link", "a.jsonl"),
        ("run hi --trace mine.txt", "mine.txt"),
        ("eval --task perplexity --data a.jsonl --journal a.jsonl", "a.jsonl"),
        ("eval --task perplexity --data a.jsonl --journal mine.txt", "mine.txt"),
        ("eval --task perplexity --data a.jsonl --plot mine.svg", "mine.svg"),
        ("bench --plot mine.png", "mine.png"),
        ("quantize needle-4m --to int8 -o mine.txt", "mine.txt"),
    ],
)
def test_a_users_file_is_left_as_it_was(refusal, monkeypatch, tmp_path, arguments, victim):
    monkeypatch.chdir(tmp_path)
    Path("a.jsonl").write_text(DATA)
    Path("link").symlink_to("a.jsonl")
    before = DATA if victim == "a.jsonl" else "min_layers: 2  # mine"
    Path(victim).write_text(before)
    message = refusal(*arguments.split())
    assert victim in message or "link" in message
    assert Path(victim).read_text() == before


@pytest.mark.parametrize("name", ["a.yaml", "a.md", "a.png"])
def test_its_own_file_is_replaced_unless_someone_has_edited_it(tmp_path, name):
    path = tmp_path / name
    path.write_text("min_layers: 2\n")
    seal(path)
    check_output(path, [], force=False)
    path.write_text(path.read_text().replace("2", "3", 1))
    with pytest.raises(Error, match="--force"):
        check_output(path, [], force=False)
    check_output(path, [], force=True)


def test_a_killed_runs_draft_is_removed_and_a_living_ones_is_not(command, tmp_path):
    for name in ("out.partial-1", "out.partial-2", "out.partial-notes"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "model.safetensors").touch()
    living = os.open(tmp_path / "out.partial-2", os.O_RDONLY)
    fcntl.flock(living, fcntl.LOCK_EX)
    command.output("quantize", "needle-4m", "--to", "int8", "--text-tokens", 0, "-o", tmp_path / "out")
    os.close(living)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "out.partial-2", "out.partial-notes"]
