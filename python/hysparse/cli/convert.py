"""`hysparse convert`: make a student with linear prefill, and say what it keeps of its teacher."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from hysparse.cli.options import Encoding, parse_tokens
from hysparse.cli.terminal import note, print_table
from hysparse.cli.train import Overrides, pytorch
from hysparse.evals.results import length_name
from hysparse.units import scaled

_MODELS = {"teacher": "teacher", "before": "student before", "after": "student after"}


def convert(
    model: Annotated[str, typer.Argument(help="The teacher: a Llama-, Qwen- or SmolLM3-style folder or Hub id.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="A new folder, or a run to resume.")],
    overrides: Overrides = None,
    data: Annotated[
        list[str] | None,
        typer.Option(metavar="PATH", help="Text to distil on; by default Python's library. Repeatable."),
    ] = None,
    held_out: Annotated[
        list[str] | None,
        typer.Option(metavar="PATH", help="Text to judge on; by default Python's language reference."),
    ] = None,
    encoding: Encoding = None,
    steps: Annotated[int, typer.Option(min=0, help="Of training; 0 only fits the start.")] = 800,
    length: Annotated[int, typer.Option(parser=parse_tokens, metavar="TOKENS", help="Of each row.")] = 4096,
    batch: Annotated[int, typer.Option(min=1, help="Rows in a step.")] = 4,
    samples: Annotated[int, typer.Option(min=0, help="For each figure of the report; 0 for no report.")] = 50,
    lengths: Annotated[str, typer.Option(help="Of the report's long contexts; empty for none.")] = "8k,32k,128k",
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as one object.")] = False,
) -> None:
    """Make a student with linear prefill and exact reuse after edits, and report what it keeps of its teacher."""
    long = sorted({parse_tokens(each) for each in lengths.split(",") if each.strip()})
    with pytorch("set recompute=true, or lower --length"):
        from hysparse.conversion import report, run
        from hysparse.conversion.settings import Conversion
        from hysparse.training import processes
        from hysparse.training.recipe import make_settings

        fields = {
            "teacher": model,
            "output": str(output),
            "encoding": encoding or "",
            "data": data or [],
            "held_out": held_out or [],
            "steps": steps,
            "length": length,
            "batch": batch,
        }
        settings, watcher = run.fitted_to_teacher(make_settings(Conversion, fields, overrides or [])), _Watcher()
        log = run.convert(settings, watcher)
        first = processes.rank() == 0
        processes.leave()
        if first:
            note(f"The student is in {output}, after {settings.tokens_in(settings.steps):,} tokens")
        if first and samples:
            results = report.judge(settings, samples, long, watcher)
            results["after"]["curve"] = [entry for entry in log if "student" in entry]
            (output.expanduser() / "report.json").write_text(json.dumps(results, indent=1), encoding="utf-8")
            print(json.dumps(results)) if as_json else _print_report(results)


class _Watcher:
    def advance(self, task: str, done: int, total: int) -> None:
        if done == 1 or done * 10 // total > (done - 1) * 10 // total:
            note(f"{task}: {done} of {total}")

    def log(self, entry: dict[str, Any]) -> None:
        if "loss" in entry:
            note(f"Step {entry['step']}: loss {entry['loss']:.4f}, {scaled(entry['tokens_per_second'])} tokens/s")
        for who in filter(entry.get, ("teacher", "student")):
            note(f"Held out, {who}: {_quality(entry[who])}")
            if "in_context" in entry[who]:
                note(f"  after more text: {_quality(entry[who]['in_context'])}")


def _quality(measured: dict[str, Any]) -> str:
    shares = (
        f"{name.replace('_', ' ')} {_percent(measured[name])}"
        for name in ("agreement", "first_tokens", "answers", "calls")
    )
    return f"perplexity {_shown(measured['perplexity'], '.2f')}, {', '.join(shares)}"


def _print_report(results: dict[str, Any]) -> None:
    columns = [_lines(results[name]) for name in _MODELS]
    rows = [[label, *(column.get(label, "-") for column in columns)] for label in columns[0]]
    print_table("On held-out material", ["", *_MODELS.values()], rows)
    for each in results["teacher"]["long"]:
        if "rope_scaling" in each:
            note(
                f"At {length_name(each['length'])}, the teacher ran with YaRN, times {each['rope_scaling']['factor']}."
            )


def _lines(result: dict[str, Any]) -> dict[str, str]:
    lines = {
        "perplexity": _shown(result["perplexity"]["value"], ".2f"),
        "agreement on chat": _percent(result["agreement"]),
        "tool calls": _percent(result["tool_calls"]),
        "tool calls after a text": _percent(result["far_tool_calls"]),
        "calls where there are no tools": _percent(result["invented_calls"]),
        f"look-up at {length_name(result['retrieval']['length'])}": _percent(result["retrieval"]["value"]),
    }
    for each in result["long"]:
        at = f" at {length_name(each['length'])}"
        lines |= {row["task"].partition("/")[2] + at: _percent(row["value"]) for row in each["tasks"]}
        lines["first token" + at] = f"{each['first_token_seconds']:.2f} s"
        lines["cache" + at] = scaled(each["cache_bytes"], "B")
        lines["edit" + at] = f"{each['edit_seconds']:.2f} s, {_percent(each['edit_recomputed'])} of entries"
    return lines


def _shown(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)


def _percent(value: float | None) -> str:
    return _shown(value and value / 100, ".1%")
