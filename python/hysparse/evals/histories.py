"""An agent's history of real files with facts planted in them, before and after some edits."""

import random
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from hysparse.error import Error
from hysparse.evals.filler import distinct, word
from hysparse.server.conversation import Conversation, Message, Tool, ToolCall
from hysparse.text.documents import read_documents

CLEARED = "[This result was cleared to save space.]"
KEPT, CHANGED, JOINED = 12, 6, 7  # questions about each history
_RESULTS = 10
_READ = Tool("read_file", "Read a file.", {"type": "object", "properties": {"path": {"type": "string"}}})


@dataclass(frozen=True)
class Quiz:
    kind: str
    question: str
    lead: str  # the reply begins with this, so that it is short and calls no tool
    answer: str
    stale: str | None = None
    stop: str = "."

    def score(self, reply: str) -> float:
        return float(self.answer in reply and (self.stale is None or self.stale not in reply))


@dataclass(frozen=True)
class Result:
    path: str
    lines: list[str]

    def messages(self) -> list[Message]:
        call = ToolCall(_READ.name, {"path": self.path}, self.path)
        return [Message("assistant", calls=[call]), Message("tool", "\n".join(self.lines), call_id=call.id)]


@dataclass(frozen=True)
class Version:
    date: str
    results: list[Result]

    def conversation(self, *more: Message, reply_start: str = "") -> Conversation:
        opening = [
            Message("system", f"You are a coding agent. The session began on {self.date}."),
            Message("user", "Read the project's files. I will then ask about the notes in them."),
        ]
        read = [message for result in self.results for message in result.messages()]
        return Conversation([*opening, *read, *more], [_READ], reply_start=reply_start)

    def asked(self, quiz: Quiz) -> Conversation:
        done = Message("assistant", "I have read them.")
        return self.conversation(done, Message("user", quiz.question), reply_start=quiz.lead)

    def cleared(self, index: int) -> "Version":
        results = [replace(each, lines=[CLEARED]) if i == index else each for i, each in enumerate(self.results)]
        return replace(self, results=results)


@dataclass(frozen=True)
class History:
    before: Version
    after: Version
    quizzes: list[Quiz]
    sequel: Result  # more of a file that was read, to be scored


@dataclass
class _Planter:
    rng: random.Random
    name: Callable[[], str] = field(init=False)
    number: Callable[[], str] = field(init=False)

    def __post_init__(self) -> None:
        self.name = distinct(lambda: word(self.rng)[:6])
        self.number = distinct(lambda: str(self.rng.randrange(10000, 65536)))

    def note(self, result: Result, sentence: str) -> None:
        result.lines.insert(self.rng.randint(0, len(result.lines)), f"# Note: {sentence}")

    def port(self, kind: str, result: Result) -> Quiz:
        service, port = self.name(), self.number()
        self.note(result, f"the port of {service} is {port}.")
        return Quiz(kind, f"What is the port of {service}?", f"The port of {service} is", port)

    def room(self, first: Result, second: Result) -> Quiz:
        service, team, room = self.name(), self.name(), self.number()
        self.note(first, f"{service} is owned by team {team}.")
        self.note(second, f"team {team} sits in room {room}.")
        question = f"Which room is the team that owns {service} in?"
        return Quiz("joined", question, f"{service} is owned by team", room, stop="\n")


def source_files(paths: Sequence[Path], encoding: str | None = None) -> list[tuple[str, str]]:
    """Names and texts: of the user's documents, or else of Python's standard library."""
    if paths:
        return [(each.path.name, each.text) for each in read_documents(paths, encoding) if each.text]
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    return [(module.name, module.read_text("utf-8", errors="ignore")) for module in modules]


def make_history(rng: random.Random, files: Sequence[tuple[str, str]], size: int) -> History:
    """Each result has about `size` characters of a file.

    The date changes, the first result is cleared, one is dropped, one is inserted, and facts change in two.
    """
    pieces = _pieces(rng, files, size)
    results, sequels = zip(*(next(pieces) for _ in range(_RESULTS + 1)), strict=True)
    *read, inserted = results
    dropped, *changing = (read[index] for index in rng.sample(range(1, _RESULTS), 3))
    kept = [result for result in read[1:] if result is not dropped]

    plant = _Planter(rng)
    quizzes = [plant.port("kept", kept[index % len(kept)]) for index in range(KEPT)]
    quizzes += [plant.room(*rng.sample([*kept, inserted], 2)) for _ in range(JOINED)]
    for gone in (read[0], dropped):  # so that what is removed resembles what is asked for
        plant.port("", gone)
    old = [plant.port("changed", changing[index % len(changing)]) for index in range(CHANGED)]
    new_ports = {quiz.answer: plant.number() for quiz in old}
    quizzes += [replace(quiz, answer=new_ports[quiz.answer], stale=quiz.answer) for quiz in old]
    rng.shuffle(quizzes)

    def changed(line: str) -> str:
        head, _, port = line.removesuffix(".").rpartition(" ")
        return f"{head} {new_ports[port]}." if port in new_ports and line.startswith("# Note: ") else line

    later = [replace(result, lines=[*map(changed, result.lines)]) for result in [read[0], *kept]]
    later.insert(rng.randint(1, len(later) - 1), inserted)
    sequel = sequels[results.index(rng.choice(kept))]
    return History(Version("3 March", read), Version("4 March", later).cleared(0), quizzes, sequel)


def _pieces(rng: random.Random, files: Sequence[tuple[str, str]], size: int) -> Iterator[tuple[Result, Result]]:
    """Pieces of files, each with the one that follows it. None overlaps another."""
    places = [(name, text, start) for name, text in files for start in range(0, len(text) - 2 * size + 1, 2 * size)]
    if len(places) <= _RESULTS:
        raise Error(f"edits needs more data at this length: {_RESULTS + 1} passages of {2 * size} characters")
    for name, text, start in rng.sample(places, _RESULTS + 1):
        first, second = (
            Result(f"{name}:{text.count(chr(10), 0, at) + 1}", text[at : at + size].splitlines())
            for at in (start, start + size)
        )
        yield first, second
