"""`hysparse eval`: judge a model on long contexts."""

import contextlib
import dataclasses
import itertools
import json
from pathlib import Path
from typing import Annotated

import typer

from hysparse.checkpoint import locate_tokenizer
from hysparse.cli.options import Encoding, Think, parse_tokens
from hysparse.cli.outputs import Force, check_not_input, seal
from hysparse.cli.terminal import check_plot, killed_by_ctrl_c, note, print_table, progress_bar
from hysparse.engine import Engine
from hysparse.error import Error
from hysparse.evals import edits
from hysparse.evals.cases import Settings, digest
from hysparse.evals.journal import Journal, kept_until_finished
from hysparse.evals.models import LocalModel, Model
from hysparse.evals.remote import RemoteModel
from hysparse.evals.results import Row, band_names, length_name
from hysparse.evals.run import FAMILIES, check_data, run_tasks, select_tasks
from hysparse.options import EngineOptions
from hysparse.text.tokenizer import Tokenizer

GENERATED_NOTICE = "Tasks named -style are generated here. Their scores are not those of the benchmarks they imitate."


def eval(
    options: EngineOptions,
    task: Annotated[list[str], typer.Option(metavar="NAME,...", help=f"{', '.join(FAMILIES)}. Repeatable.")],
    lengths: Annotated[str | None, typer.Option(metavar="TOKENS,...", help="Such as 4k,32k,1M.")] = None,
    data: Annotated[
        list[Path] | None,
        typer.Option(metavar="PATH", help="Texts, conversations, a benchmark's file, or filler. Repeatable."),
    ] = None,
    encoding: Encoding = None,
    samples: Annotated[
        int | None,
        typer.Option(min=1, help="For each task and length; by default 50 (edits: 200), or all the data."),
    ] = None,
    seed: Annotated[int, typer.Option(help="Of generated questions.")] = 0,
    max_tokens: Annotated[int | None, typer.Option(min=1, help="The longest reply; by default the task's.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue questions as text, with no chat template.")] = False,
    think: Think = None,
    score_last: Annotated[
        int | None,
        typer.Option(parser=parse_tokens, metavar="TOKENS", help="perplexity: score only the end of each piece."),
    ] = None,
    evaluator: Annotated[
        str | None, typer.Option(metavar="DIR_OR_HUB_ID", help="longppl: the model that picks the key tokens.")
    ] = None,
    short_context: Annotated[
        int, typer.Option(parser=parse_tokens, metavar="TOKENS", help="longppl: what key tokens must reach past.")
    ] = 4096,
    url: Annotated[
        str | None, typer.Option(help="An OpenAI-compatible server; --model is then its name there.")
    ] = None,
    api_key: Annotated[str | None, typer.Option(envvar="HYSPARSE_EVAL_API_KEY", help="For --url.")] = None,
    tokenizer: Annotated[
        str | None, typer.Option(metavar="DIR_OR_HUB_ID", help="For --url: exact lengths, and perplexities.")
    ] = None,
    parallel: Annotated[int, typer.Option(min=1, max=1024, help="Samples that run at once.")] = 4,
    journal: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Keeps each sample for good; a run skips those in it.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one object.")] = False,
    plot: Annotated[Path | None, typer.Option(help="Draw scores by depth and length in this PNG or SVG file.")] = None,
    force: Force = False,
) -> None:
    """Measure perplexity and long-context retrieval, through the engine or at a URL."""
    tasks = select_tasks(name for each in task for name in each.split(","))
    settings = Settings(
        lengths=sorted({parse_tokens(each) for each in lengths.split(",")}) if lengths is not None else [],
        data=data or [],
        encoding=encoding,
        samples=samples,
        seed=seed,
        max_tokens=max_tokens,
        score_last=score_last,
        short_context=short_context,
        note=note,
    )
    changed = _changed_options(options)
    if url and changed:
        raise Error(f"--{next(iter(changed)).replace('_', '-')} sets up the engine, which --url does not use")
    if url and think is not None:
        raise Error("--think sets up the engine's chat template, which --url does not use")
    if edits.TASK in tasks:
        if url or raw or think or len(tasks) > 1:
            raise Error("edits sets the engine up for itself: give no other task, --url, --raw or --think with it")
        options = dataclasses.replace(options, reuse="splice", repair="off")
    if tokenizer and not url:
        raise Error("--tokenizer goes with --url: the engine uses the model's own")
    if "longppl" in tasks and evaluator is None:
        raise Error("longppl needs --evaluator, a model that is good at long contexts, to pick the key tokens")
    if plot:
        check_plot(plot, settings.data, force)
    for appended in (journal, options.trace):
        check_not_input(appended, settings.data)
    check_data(tasks, settings.data, encoding)
    record = Journal(journal) if journal else None

    with killed_by_ctrl_c(), contextlib.ExitStack() as stack:
        model: Model
        if url:
            counter = Tokenizer(locate_tokenizer(tokenizer)) if tokenizer else None
            model = RemoteModel(url, options.model, api_key, counter, raw)
        else:
            model = LocalModel(stack.enter_context(Engine(options)), raw, think)
        if "longppl" in tasks:
            exact = Engine(evaluator, device=options.device, threads=options.threads, reuse="off")
            settings = dataclasses.replace(settings, evaluator=LocalModel(stack.enter_context(exact)))
        if record is None:
            run = digest(model.identity, tasks, settings.lengths, [path.resolve() for path in settings.data], seed)
            record = stack.enter_context(kept_until_finished(run, note))
        show, done = stack.enter_context(progress_bar("Scoring")), itertools.count(1)
        rows = run_tasks(tasks, model, settings, record, parallel, lambda: show(next(done), 0))

    if as_json:
        about: dict[str, object] = {
            "model": model.name,
            "url": url,
            "options": changed,
            "seed": seed,
            "evaluator": evaluator,
        }
        about |= {"data": settings.data, "results": [dataclasses.asdict(row) for row in rows]}
        print(json.dumps(about, default=str))
    else:
        title = ", ".join([model.name, *(f"{name} {value}" for name, value in changed.items())])
        (_print_beside_cold if edits.TASK in tasks else _print)(title, rows)
    if plot:
        _plot(model.name, rows, plot)


def _changed_options(options: EngineOptions) -> dict[str, object]:
    usual = dataclasses.asdict(EngineOptions(model=options.model))
    return {name: value for name, value in dataclasses.asdict(options).items() if value != usual[name]}


def _result(metric: str, value: float | None, interval: tuple[float, float] | None, sign: str = "") -> list[str]:
    form = sign + (".1f" if metric == "score" else ".2f" if sign else ".5g")
    ends = f"{interval[0]:{form}} to {interval[1]:{form}}" if interval else ""
    return ["none" if value is None else format(value, form), ends]


def _print_beside_cold(title: str, rows: list[Row]) -> None:
    cells = [
        [
            row.task,
            length_name(row.length),
            *_result(row.metric, row.value, row.interval),
            *_result(row.metric, row.cold.value, row.cold.interval),
            *_result(row.metric, row.cold.difference, row.cold.difference_interval, "+"),
            f"{row.samples:,}",
            f"{row.cold.computed_share:.0%}",
        ]
        for row in rows
        if row.cold
    ]
    results = [name for side in ("warm", "cold", "difference") for name in (side, "95% interval")]
    print_table(title, ["task", "length", *results, "samples", "computed\nwhen warm"], cells)
    print("Differences are in points, and for perplexity in percent.")


def _print(title: str, rows: list[Row]) -> None:
    def cells(row: Row) -> list[str]:
        counts = [row.samples, row.mean_prompt_tokens, row.scored_tokens]
        result = _result(row.metric, row.value, row.interval)
        return [row.task, length_name(row.length), *result, *("" if n is None else f"{n:,}" for n in counts)]

    header = ["task", "length", "result", "95% interval", "samples", "prompt\ntokens", "scored\ntokens"]
    print_table(title, header, map(cells, rows))
    by_depth = [
        [row.task, length_name(row.length), *("" if score is None else f"{score:.0f}" for score in row.by_depth)]
        for row in rows
        if row.by_depth
    ]
    if by_depth:
        print_table("\nScores by the answer's depth", ["task", "length", *band_names()], by_depth)
    if any("-style/" in row.task for row in rows):
        print(GENERATED_NOTICE)


def _plot(title: str, rows: list[Row], path: Path) -> None:
    from hysparse.evals.heat_map import draw

    placed = [row for row in rows if row.by_depth]
    if not placed:
        raise Error(f"{path} was not drawn: none of these tasks has its answer at one depth")
    draw(title, placed, path)
    seal(path)
