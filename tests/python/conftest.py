import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import hysparse
from hysparse.checkpoint import BUNDLED_LIMITS
from hysparse.cli import main
from hysparse.options import BUNDLED_MODEL

ROOT = Path(__file__).parents[2]


def with_a_model(arguments):
    """The default model is gigabytes, so the commands that would fetch it get the bundled one."""
    command, *rest = map(str, arguments) if arguments else [None]
    needs_one = command in ("run", "serve", "eval") and not {"--model", "--url"} & set(rest)
    return [*filter(None, [command]), *(["--model", "needle-4m"] if needs_one else []), *rest]


def only_line(errors):
    (line,) = (line for line in errors.splitlines() if line not in BUNDLED_LIMITS.values())
    return line


class Command:
    """Runs `hysparse` as a user does."""

    program = str(Path(sys.executable).with_name("hysparse"))

    def __call__(self, *arguments, stdin=b""):
        done = subprocess.run([self.program, *with_a_model(arguments)], input=stdin, capture_output=True, timeout=300)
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
        return only_line(done.stderr)


@pytest.fixture(scope="session")
def command():
    return Command()


@pytest.fixture
def refusal(monkeypatch, capfd):
    """As `Command.refusal`, but in this process: for long tables of cases, where starting Python takes all the time."""

    def refuse(*arguments):
        monkeypatch.setattr(sys, "argv", ["hysparse", *with_a_model(arguments)])
        with pytest.raises(SystemExit) as stopped:
            main()
        status, (output, errors) = stopped.value.code, capfd.readouterr()
        assert status and output == ""
        return only_line(errors + status if isinstance(status, str) else errors)

    return refuse


@pytest.fixture(scope="session")
def checkout():
    return ROOT


@pytest.fixture(scope="session")
def needle():
    with hysparse.Engine("needle-4m", device="cpu") as engine:
        yield engine


@pytest.fixture(scope="session")
def drafts():
    """Dictates a reply that takes up every other guess. Gives it with the prompt, and the guess at each position."""

    def dictate(engine, prompt, length=40):
        ids, guesses = list(prompt), {}
        unused = (token for token in range(engine.info.vocab_size) if token not in ids)

        def only(token):
            return (1 << token).to_bytes(token // 8 + 1, "little")

        greedy = hysparse.Sampling(temperature=0, repetition_penalty=1)
        with engine.stream(prompt, max_tokens=length, masked=True, ignore_eos=True, sampling=greedy) as stream:
            stream.allow(only(next(unused)))
            for output in (output for output in stream if output.tokens):
                ids += [token.id for token in output.tokens]
                guesses |= dict(zip([len(ids)], output.guesses, strict=False))
                # No pair of tokens comes twice, so the context suggests nothing.
                stream.allow(*map(only, [*output.guesses[: len(guesses) % 2], next(unused)]))
        assert output.usage.accepted_tokens > 5 and len(guesses) > 15
        return ids, guesses

    return dictate


@pytest.fixture
def model_copy(tmp_path):
    return Path(shutil.copytree(BUNDLED_MODEL, tmp_path / "model"))
