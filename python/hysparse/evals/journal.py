"""Each sample's outcome on a line of a file, so that a killed run resumes."""

import contextlib
import dataclasses
import json
import os
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from hysparse.evals.cases import Case, Outcome
from hysparse.text.documents import Record

_OPENING = b'{"hysparse_eval": 1, '  # the format's version


class Journal:
    """Outcomes are found by a digest of the model and the sample, so any runs may share a file. None keeps nothing."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._lock = threading.Lock()
        self._outcomes: dict[str, Outcome] = {}
        if path is None:
            return
        with path.open("a+b") as stream:
            stream.seek(0)
            for number, line in enumerate(stream, 1):
                if not line.endswith(b"\n") and line.startswith(_OPENING[: len(line)]):
                    stream.truncate(stream.tell() - len(line))  # the kill came in the middle of it
                elif line.strip():
                    self._read(line, Record(path, number))

    def __len__(self) -> int:
        return len(self._outcomes)

    def find(self, case: Case) -> Outcome | None:
        return self._outcomes.get(case.key)

    def add(self, case: Case, outcome: Outcome) -> None:
        if self._path is None:
            return
        fields = {"key": case.key, "task": case.task, "length": case.length, "depth": case.depth}
        with self._lock, self._path.open("ab") as stream:
            stream.write(_OPENING + json.dumps(fields | dataclasses.asdict(outcome))[1:].encode() + b"\n")

    def _read(self, line: bytes, record: Record) -> None:
        try:
            fields = json.loads(line)
            if fields["hysparse_eval"] != 1:
                raise ValueError
            numbers = float(fields["total"]), int(fields["count"]), int(fields["prompt_tokens"])
            self._outcomes[fields["key"]] = Outcome(*numbers, fields["reply"], fields.get("computed_tokens"))
        except (KeyError, TypeError, ValueError, RecursionError):
            raise record.error("not a line of an evaluation's journal, version 1") from None


@contextlib.contextmanager
def kept_until_finished(name: str, note: Callable[[str], None]) -> Iterator[Journal]:
    """A journal in the user's cache. Only an unfinished run leaves it there, so a finished one is measured afresh."""
    path = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hysparse" / "eval" / f"{name}.jsonl"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        journal = Journal(path)
    except OSError as error:
        note(f"This run cannot resume without --journal: {error.filename}: {error.strerror}")
        yield Journal(None)
        return
    if len(journal):
        note(f"Resuming from {path}. Finished samples: {len(journal)}")
    yield journal
    path.unlink(missing_ok=True)
