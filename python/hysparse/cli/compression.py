"""What `quantize` and `prune` share: their output, and what it costs in quality."""

import dataclasses
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from hysparse.cli.terminal import killed_by_ctrl_c, note
from hysparse.engine import Engine
from hysparse.error import Error
from hysparse.options import EngineOptions
from hysparse.text.documents import language_reference
from hysparse.text.files import read_text
from hysparse.text.tokenizer import Tokenizer
from hysparse.units import scaled

Output = Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="A new or empty folder.")]
HeldOutText = Annotated[Path | None, typer.Option(help="For perplexity; by default Python's language reference.")]
HeldOutTokens = Annotated[int, typer.Option(min=0, help="How much of the text to score; 0 for none.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one object.")]

_PASSAGE = 1024  # tokens scored together


def report_cost(options: EngineOptions, source: Path, output: Path, ids: Sequence[int], as_json: bool) -> None:
    folders = {"before": source, "after": output}
    sizes = {
        when: sum(file.stat().st_size for file in folder.glob("*.safetensors")) for when, folder in folders.items()
    }
    note(f"Wrote {output}: {scaled(sizes['after'], 'B')} of weights, from {scaled(sizes['before'], 'B')}")
    report: dict[str, Any] = {"output": str(output), "weight_bytes": sizes, "perplexity": None}
    if ids:
        with killed_by_ctrl_c():
            before, after = (
                _perplexity(dataclasses.replace(options, model=str(f), revision=None), ids) for f in folders.values()
            )
        report["perplexity"] = {"before": before, "after": after, "tokens": len(ids)}
        if not as_json:
            print(
                f"Perplexity on {len(ids):,} tokens: {before:.3f} before, {after:.3f} after ({after / before - 1:+.2%})"
            )
    if as_json:
        print(json.dumps(report))


def held_out_ids(folder: Path, path: Path | None, count: int, encoding: str | None) -> Sequence[int]:
    if count == 0:
        return []
    if path is None and not (folder / "tokenizer.json").is_file():
        note(f"{folder} has no tokenizer.json, so perplexity is not measured")
        return []
    ids = Tokenizer(folder).encode(language_reference() if path is None else read_text(path, encoding))[:count]
    if len(ids) < 2:
        raise Error("perplexity needs a text of at least two tokens")
    return ids


def _perplexity(options: EngineOptions, ids: Sequence[int]) -> float:
    with Engine(options, reuse="off") as engine:
        length = min(_PASSAGE, engine.info.max_context - 1)
        passages = [ids[start : start + length] for start in range(0, len(ids), length)]
        outputs = [engine.generate(passage, max_tokens=1, prompt_logprobs=True) for passage in passages]
    logprobs = [token.logprob for output in outputs for token in output.prompt_logprobs]
    return math.exp(-sum(logprobs) / len(logprobs))
