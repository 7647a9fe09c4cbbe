"""The benchmarks' own files, as their authors publish or generate them."""

import collections
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from hysparse.error import Error
from hysparse.evals import questions, ruler_v2
from hysparse.evals.cases import Case, Settings, question_case
from hysparse.evals.models import Model
from hysparse.evals.questions import Question, asked
from hysparse.text.documents import Record, read_messages, read_records

_RULER_REPLY_TOKENS = {"vt": 30, "cwe": 120, "fwe": 50, "qa": 32}  # and 128 for needles


def _task_name(path: Path) -> str:
    """RULER writes TASK/validation.jsonl, and RULER-v2 TASK/test.jsonl."""
    return path.resolve().parent.name if path.stem in ("validation", "test") else path.stem


def _ruler(record: Record) -> tuple[str, Question]:
    name = _task_name(record.path)
    kind = name.partition("_")[0]
    text, answers = _text(record, "input"), _texts(record, "outputs")
    if not answers:
        raise record.error('"outputs" is empty')
    position, length = record.fields.get("token_position_answer"), record.fields.get("length")
    placed = len(answers) == 1 and isinstance(position, int) and isinstance(length, int) and 0 <= position < length
    return name, Question(
        asked(text + _text(record, "answer_prefix", "")),
        answers,
        questions.any_found if kind == "qa" else questions.share_found,
        _RULER_REPLY_TOKENS.get(kind, 128),
        record.fields["token_position_answer"] / record.fields["length"] if placed else None,
        formatted=True,
    )


def _ruler_v2(record: Record) -> tuple[str, Question]:
    name, answer = _task_name(record.path), record.fields.get("expected_answer")
    if name not in ruler_v2.GRADES:
        raise Error(f"{record.path} or its folder must have the name of its task: {', '.join(ruler_v2.GRADES)}")
    answers = [answer] if isinstance(answer, str) else _texts(record, "expected_answer")
    if not answers:
        raise record.error('"expected_answer" is empty')
    return name, Question(asked(_text(record, "question")), answers, ruler_v2.GRADES[name], 2048)


def _mrcr(record: Record) -> tuple[str, Question]:
    prompt = record.fields.get("prompt")
    try:
        messages = read_messages(record, json.loads(prompt) if isinstance(prompt, str) else prompt)
    except (ValueError, RecursionError):
        raise record.error('"prompt" must be a list of messages in JSON') from None
    prefix = _text(record, "random_string_to_prepend")
    passage = _text(record, "answer").removeprefix(prefix)
    contents = [message["content"] for message in messages]
    depth = (
        sum(map(len, contents[: contents.index(passage)])) / sum(map(len, contents))
        if passage and passage in contents
        else None
    )
    name = f"{record.fields['n_needles']}-needle" if "n_needles" in record.fields else record.path.stem
    return name, Question(messages, [prefix, passage], questions.similarity_after_prefix, 2048, depth)


def _graphwalks(record: Record) -> tuple[str, Question]:
    question = Question(asked(_text(record, "prompt")), _texts(record, "answer_nodes"), questions.final_list_f1, 8192)
    return _text(record, "problem_type", record.path.stem), question


READERS: dict[str, Callable[[Record], tuple[str, Question]]] = {
    "ruler": _ruler,
    "ruler-v2": _ruler_v2,
    "mrcr": _mrcr,
    "graphwalks": _graphwalks,
}


def read(benchmark: str, paths: list[Path], encoding: str | None = None) -> Iterator[tuple[str, Question]]:
    for path in paths:
        for record in _parquet_rows(path) if path.suffix.lower() == ".parquet" else read_records(path, encoding):
            name, question = READERS[benchmark](record)
            yield f"{benchmark}/{name}", question


def cases(benchmark: str, model: Model, settings: Settings) -> Iterator[Case]:
    """A question counts for the first length that holds its prompt."""
    lengths = settings.lengths_for(model, *(4096 << doublings for doublings in range(9)))
    taken: collections.Counter[tuple[str, int]] = collections.Counter()
    too_long = 0
    for task, question in read(benchmark, settings.data, settings.encoding):
        tokens = model.count(task, question)
        length = next((each for each in lengths if tokens <= each), None)
        if length is None:
            too_long += 1
        elif taken[task, length] != settings.samples:
            taken[task, length] += 1
            yield question_case(task, length, question, model, settings)
    if too_long:
        settings.note(f"{benchmark}: left out {too_long} of the questions, for having over {lengths[-1]} tokens")


class _Row(Record):
    @property
    def place(self) -> str:
        return f"{self.path}, row {self.line}"


def _parquet_rows(path: Path) -> Iterator[Record]:
    try:
        import pyarrow.parquet
    except ImportError:
        raise Error(f"{path} needs pyarrow: pip install 'hysparse[eval]'") from None
    with path.open("rb") as stream:
        try:
            batches = pyarrow.parquet.ParquetFile(stream).iter_batches(batch_size=8)
            for number, fields in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
                yield _Row(path, number, fields)
        except pyarrow.ArrowException as error:
            raise Error(f"{path} is not a whole Parquet file: {error}") from None


def _text(record: Record, key: str, default: str | None = None) -> str:
    value: Any = record.fields.get(key, default)
    if not isinstance(value, str):
        raise record.error(f'needs "{key}", a string')
    return value


def _texts(record: Record, key: str) -> list[str]:
    values = record.fields.get(key)
    if not isinstance(values, list) or not all(isinstance(value, str) for value in values):
        raise record.error(f'needs "{key}", a list of strings')
    return values
