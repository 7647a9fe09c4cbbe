"""Choosing tasks, and running their samples."""

import collections
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent import futures
from pathlib import Path

from hysparse.error import Error
from hysparse.evals import edits, generated, perplexity, published
from hysparse.evals.cases import Case, Outcome, Settings
from hysparse.evals.journal import Journal
from hysparse.evals.models import Model
from hysparse.evals.results import Row, Sample, compare, summarize
from hysparse.text.documents import read_documents

_CASES: dict[str, Callable[[str, Model, Settings], Iterator[Case]]] = {
    **dict.fromkeys(perplexity.TASKS, perplexity.cases),
    **dict.fromkeys(generated.GENERATORS, generated.cases),
    **dict.fromkeys(published.READERS, published.cases),
    edits.TASK: edits.cases,
}
FAMILIES = list(dict.fromkeys(task.partition("/")[0] for task in _CASES))


def select_tasks(names: Iterable[str]) -> list[str]:
    """A family's name stands for all its tasks."""
    tasks = []
    for name in (each.strip().lower() for each in names):
        family = name.partition("/")[0]
        members = [task for task in _CASES if task.partition("/")[0] == family]
        if (name != family and name not in members) or not members:
            raise Error(f"there is no task {name!r}: choose from {', '.join(members or FAMILIES)}")
        tasks += members if name == family else [name]
    return list(dict.fromkeys(tasks))


def check_data(tasks: Sequence[str], paths: list[Path], encoding: str | None = None) -> None:
    """Reads every line, so that a bad one is found before any work is done."""
    for task in tasks:
        if not paths and task in published.READERS:
            style = task.removesuffix("-v2") + "-style"
            raise Error(f"{task} reads the benchmark's own files, given with --data; {style} generates questions")
        if not paths and task in perplexity.TASKS:
            raise Error(f"{task} needs --data: text files, or .jsonl files")
        if task in published.READERS:
            collections.deque(published.read(task, paths, encoding), maxlen=0)
        else:
            for document in read_documents(paths, encoding):
                perplexity.check(task, document)


def run_tasks(
    tasks: Sequence[str], model: Model, settings: Settings, journal: Journal, parallel: int, advance: Callable[[], None]
) -> list[Row]:
    groups: dict[str, dict[int, list[Sample]]] = {}
    for task in tasks:
        samples = _samples(_CASES[task](task, model, settings), journal, parallel, advance)
        if not samples:
            raise Error(f"{task} found nothing to score in the data at these lengths")
        for name, length, sample in samples:
            # All questions about edits count together too.
            together = [f"{task}/all"] if task == edits.TASK and sample.outcome.reply is not None else []
            for group in [name, *together]:
                groups.setdefault(group, {}).setdefault(length, []).append(sample)
    return [
        (compare if task.startswith(edits.TASK) else summarize)(task, length, groups[task][length])
        for task in sorted(groups, key=lambda name: (tasks.index(name if name in tasks else name.split("/")[0]), name))
        for length in sorted(groups[task])
    ]


def _samples(
    cases: Iterable[Case], journal: Journal, parallel: int, advance: Callable[[], None]
) -> list[tuple[str, int, Sample]]:
    """Each with its task and length."""
    listed: list[tuple[str, int, float | None, str, str | None]] = []

    def with_controls() -> Iterator[Case]:
        for case in cases:
            listed.append((case.task, case.length, case.depth, case.key, case.control.key if case.control else None))
            yield from filter(None, (case, case.control))

    outcomes: dict[str | None, Outcome] = {}
    for case, outcome in _outcomes(with_controls(), journal, parallel):
        outcomes[case.key] = outcome
        advance()
    return [
        (task, length, Sample(depth, outcomes[key], outcomes.get(control)))
        for task, length, depth, key, control in listed
    ]


def _outcomes(cases: Iterable[Case], journal: Journal, parallel: int) -> Iterator[tuple[Case, Outcome]]:
    """Holds only the prompts that are running, since each may have megabytes."""

    def run(case: Case) -> tuple[Case, Outcome]:
        outcome = case.run()
        journal.add(case, outcome)
        return case, outcome

    running: set[futures.Future[tuple[Case, Outcome]]] = set()
    with futures.ThreadPoolExecutor(parallel) as pool:
        for case in cases:
            if outcome := journal.find(case):
                yield case, outcome
                continue
            if len(running) == parallel:
                done, running = futures.wait(running, return_when=futures.FIRST_COMPLETED)
                yield from (each.result() for each in done)
            running.add(pool.submit(run, case))
        yield from (each.result() for each in running)
