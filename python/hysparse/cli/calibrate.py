"""`hysparse calibrate`: find the fastest skipping policy within a budget of quality."""

from datetime import timedelta
from pathlib import Path
from typing import Annotated

import typer

from hysparse import _native
from hysparse.calibration import report
from hysparse.calibration.facts import make_facts
from hysparse.calibration.passages import SETS, choose_passages
from hysparse.checkpoint import locate, state_limits
from hysparse.cli.options import Encoding, only, parse_tokens
from hysparse.cli.outputs import Force, check_output, seal
from hysparse.cli.terminal import check_plot, note
from hysparse.error import Error
from hysparse.options import EngineOptions, locate_policy
from hysparse.text.documents import read_documents
from hysparse.text.tokenizer import Tokenizer

_SETTINGS = only(
    *("model", "device", "dtype", "kv_dtype", "quantize", "quantize_experts", "group_size", "quantize_activations"),
    *("lora", "rope_scaling", "memory", "threads", "chunk_size"),
)
_SAMPLES = 15
_LONG_SHARE = 0.4


def calibrate(
    options: Annotated[EngineOptions, _SETTINGS],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The policy; a report goes beside.")],
    data: Annotated[list[Path] | None, typer.Option(metavar="FILE", help="Text or JSONL; may repeat.")] = None,
    max_loss: Annotated[float, typer.Option(min=0, max=1, help="The allowed rise in perplexity: 0.02 is 2%.")] = 0.02,
    max_retrieval_loss: Annotated[
        float, typer.Option(min=0, max=1, help="The allowed fall in retrieval: 0.03 is 3 points.")
    ] = 0.03,
    context: Annotated[int, typer.Option(parser=parse_tokens, metavar="TOKENS", help="The longest passage.")] = 4096,
    samples: Annotated[int | None, typer.Option(min=SETS, help=f"Passages in all; by default {_SAMPLES}.")] = None,
    reply_tokens: Annotated[int, typer.Option(min=0, max=1 << 20, help="The length of a typical reply.")] = 128,
    start: Annotated[Path | None, typer.Option("--from", metavar="FILE", help="A policy to start from.")] = None,
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help="Draw the curves, as .png or .svg.")] = None,
    encoding: Encoding = None,
    force: Force = False,
) -> None:
    """Write the policy that skips most work on this device within a budget of quality."""
    if start:
        start = locate_policy(start)
        named = _native.calibration_data(str(start))
        data = data or [Path(each) for each in [named.dataset] if each]
        samples = samples or (named.sample_count and max(SETS, named.sample_count))
    if not data:
        raise Error("--data is needed, unless --from names a policy with a calibration.dataset")
    report_path, predictor = output.with_suffix(".report.md"), output.with_suffix(".predictor.safetensors")
    for each in (output, report_path):
        check_output(each, [*data, start], force)
    if not output.exists():  # else it is that policy's
        check_output(predictor, data, force)
    if plot:
        check_plot(plot, data, force)
    options = options.or_bundled()
    folder = locate(options)
    tokenizer = Tokenizer(folder)
    sets = choose_passages(list(read_documents(data, encoding)), tokenizer, samples or _SAMPLES, context)
    lengths = [len(passage.tokens) for passages in sets for passage in passages]
    long = sum(length >= context // 2 for length in lengths)
    if long < _LONG_SHARE * len(lengths):
        note(
            f"warning: only {long} of {len(lengths)} passages are long ({context // 2:,} tokens or more), "
            "so the policy may not hold for long prompts"
        )

    wanted = _native.CalibrationOptions()
    wanted.fitting, wanted.trying, wanted.checking = ([_native.Passage(p.tokens, p.hard) for p in s] for s in sets)
    wanted.facts = make_facts(tokenizer)
    wanted.max_loss, wanted.max_retrieval_loss, wanted.reply_tokens = max_loss, max_retrieval_loss, reply_tokens
    wanted.model_name, wanted.start, wanted.output = options.model_name, str(start or ""), str(output)
    method = (
        f"{len(lengths)} passages of {min(lengths):,} to {max(lengths):,} tokens: a third each to fit on, to try "
        f"settings on and to check on. Speed-ups are of the longest one's first token and a reply of "
        f"{reply_tokens} tokens."
    )
    state_limits(options)
    if Path(f"{output}.progress").exists():
        note("An earlier run was cut off. Its measurements are used again, if the model and the data are the same.")
    note(f"{method}\nFitting")
    trials = _native.calibrate(options.to_native(folder, tokenizer.size), wanted, _show)

    report_path.write_text(report.markdown(trials, max_loss, method), encoding="utf-8")
    if plot:
        report.draw(trials, max_loss, plot)
    for written in filter(None, (output, report_path, plot)):
        seal(written)
    print(report.verdict(trials, max_loss))
    note(f"Wrote {output} and {report_path}")


def _show(trial: _native.Trial, done: int, total: int) -> None:
    method, setting, _, loss, retrieval, first, each, speedup = report.cells(trial)
    name = f"{method} ({setting})" if setting else method
    times = f", {first} ms + {each} ms a token, {speedup}" if trial.first_token_seconds else ""
    left = f", up to {timedelta(seconds=round(trial.seconds_left))} left" if trial.seconds_left else ""
    note(f"[{done}/{total}{left}] {name}: perplexity {loss}, retrieval {retrieval}{times}")
