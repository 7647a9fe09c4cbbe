import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import hysparse
from hysparse.cli import main
from hysparse.options import DEFAULT_MODEL

ROOT = Path(__file__).parents[2]


class Command:
    """Runs `hysparse` as a user does."""

    program = str(Path(sys.executable).with_name("hysparse"))

    def __call__(self, *arguments, stdin=b""):
        done = subprocess.run([self.program, *map(str, arguments)], input=stdin, capture_output=True, timeout=300)
        return subprocess.CompletedProcess(done.args, done.returncode, done.stdout.decode(), done.stderr.decode())

    def output(self, *arguments, **options):
        done = self(*arguments, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def json(self, *arguments, **options):
        return json.loads(self.output(*arguments, "--json", **options))

    def refusal(self, *arguments, **options):
        done = self(*arguments, **options)
        assert done.returncode > 0
        assert done.stdout == ""
        (line,) = done.stderr.splitlines()
        return line


@pytest.fixture(scope="session")
def command():
    return Command()


@pytest.fixture
def refusal(monkeypatch, capfd):
    """As `Command.refusal`, but in this process: for long tables of cases, where starting Python takes all the time."""

    def refuse(*arguments):
        monkeypatch.setattr(sys, "argv", ["hysparse", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            main()
        status, (output, errors) = stopped.value.code, capfd.readouterr()
        assert status and output == ""
        (line,) = (errors + status if isinstance(status, str) else errors).splitlines()
        return line

    return refuse


@pytest.fixture(scope="session")
def checkout():
    return ROOT


@pytest.fixture(scope="session")
def default_engine():
    with hysparse.Engine(device="cpu") as engine:
        yield engine


@pytest.fixture
def model_copy(tmp_path):
    return Path(shutil.copytree(DEFAULT_MODEL, tmp_path / "model"))
