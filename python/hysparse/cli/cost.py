"""`hysparse cost`: what a context costs, by arithmetic on the model's shape."""

import dataclasses
import json
from typing import Annotated, Any

import typer

from hysparse import _native
from hysparse.checkpoint import locate
from hysparse.cli.options import only, parse_size, parse_tokens
from hysparse.cli.terminal import note, print_table
from hysparse.options import EngineOptions
from hysparse.units import scaled


def cost(
    options: Annotated[
        EngineOptions, only("dtype", "kv_dtype", "quantize", "quantize_experts", "group_size", "policy", "student")
    ],
    model: Annotated[str | None, typer.Argument(help="A folder, a GGUF, a config.json, a Hub id or a preset.")] = None,
    context: Annotated[int, typer.Option(parser=parse_tokens, metavar="TOKENS", help="Such as 4096 or 1M.")] = 1 << 20,
    memory: Annotated[
        int, typer.Option(parser=parse_size, metavar="SIZE", help="Holds the weights and the contexts.")
    ] = 80 * 10**9,
    as_json: Annotated[bool, typer.Option("--json", help="Print one object.")] = False,
) -> None:
    """Work out a context's cache, FLOPs and memory traffic. Loads no weights."""
    options = dataclasses.replace(options, model=model).or_bundled()
    path = locate(options, weights=False)
    report = _native.estimate_cost(options.to_native(path), context)
    ours, full = (_describe(each, memory) for each in (report.model, report.full_attention))
    skipping = {"with_policy": _describe(report.with_policy, memory)} if report.with_policy else {}
    name = options.model_name
    if context > report.max_context:
        note(f"{context:,} tokens are past the {report.max_context:,} that {name} takes; give --context.")
    if as_json:
        asked = {"model": name, "context": context, "max_context": report.max_context, "memory_bytes": memory}
        print(json.dumps({**asked, **ours, **skipping, "full_attention": full}))
        return
    columns = [_lines(each, memory) for each in (ours, *skipping.values(), full)]
    titles = ["", "This model", *(["With the policy"] if skipping else []), "With full attention"]
    rows = [(label, *(column[label] for column in columns)) for label in columns[0]]
    print_table(f"{name} at {context:,} tokens, by arithmetic", titles, rows)


def _describe(cost: _native.Cost, memory: int) -> dict[str, Any]:
    return {
        "cache_bytes": cost.cache_bytes,
        "prefill_flops": {"demand": cost.demand_flops, "exit": cost.exit_flops, "all": cost.all_flops},
        "decode_bytes": cost.decode_weight_bytes + cost.decode_cache_bytes,
        "decode_cache_bytes": cost.decode_cache_bytes,
        "weight_bytes": cost.weight_bytes,
        "total_parameters": cost.total_parameters,
        "active_parameters": cost.active_parameters,
        "contexts_that_fit": max(memory - cost.weight_bytes, 0) // cost.cache_bytes,
    }


def _lines(cost: dict[str, Any], memory: int) -> dict[str, str]:
    return {
        "Cache": scaled(cost["cache_bytes"], "B"),
        **{f"Prefill, {schedule}": scaled(flops, "FLOP") for schedule, flops in cost["prefill_flops"].items()},
        "Read for each new token": scaled(cost["decode_bytes"], "B"),
        "Weights": scaled(cost["weight_bytes"], "B"),
        "Parameters": f"{cost['total_parameters']:,}",
        "Active parameters": f"{cost['active_parameters']:,}",
        f"Contexts in {scaled(memory, 'B')}, beside the weights": f"{cost['contexts_that_fit']:,}",
    }
