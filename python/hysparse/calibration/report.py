"""The speed-quality curves of a calibration, as Markdown and as a picture."""

from collections.abc import Sequence
from pathlib import Path

from hysparse._native import MOST_TIMING_NOISE, Trial

_HEADER = ("Method", "Setting", "Perplexity", "Rise", "Retrieval", "First token, ms", "Each token, ms", "Speed-up")


def cells(trial: Trial) -> tuple[str, ...]:
    return (
        trial.method,
        trial.setting,
        f"{trial.perplexity:.3f}",
        f"{trial.loss:+.1%}",
        f"{trial.retrieval:.1%}",
        f"{trial.first_token_seconds * 1000:.1f}",
        f"{trial.token_seconds * 1000:.2f}",
        f"{trial.speedup:.2f}×" + (f" ± {trial.noise:.0%}" if trial.noise > MOST_TIMING_NOISE else ""),
    )


def verdict(trials: Sequence[Trial], max_loss: float) -> str:
    noisy = sum(trial.noise > MOST_TIMING_NOISE for trial in trials)
    warning = (
        f" The timings of {noisy} of {len(trials)} trials differed by over {MOST_TIMING_NOISE:.0%} when repeated, so a "
        "faster policy may have been missed: the machine was busy, or the passages are too short."
    )
    return _choice(trials, max_loss) + (warning if noisy else "")


def _choice(trials: Sequence[Trial], max_loss: float) -> str:
    chosen = next((trial for trial in trials if trial.chosen), None)
    if chosen is None:
        return (
            f"Nothing was faster within a rise in perplexity of {max_loss:.1%} and the allowed fall in retrieval, "
            "so the policy skips nothing."
        )
    full = next(trial for trial in trials if trial.held_out)
    first, each = chosen.first_token_seconds / full.first_token_seconds, chosen.token_seconds / full.token_seconds
    return (
        f"Chose {chosen.setting}. On held-out text: perplexity {chosen.loss:+.1%}, retrieval {chosen.retrieval:.0%} "
        f"from {full.retrieval:.0%}, time to first token {first - 1:+.0%}, time for each later token {each - 1:+.0%}."
    )


def markdown(trials: Sequence[Trial], max_loss: float, method: str) -> str:
    lines = ["# Calibration", "", verdict(trials, max_loss), "", method]
    for title, held_out in (("Each method alone", False), ("Combinations, on held-out text", True)):
        if rows := [cells(trial) for trial in trials if trial.held_out == held_out]:
            table = [_HEADER, ("---",) * 2 + ("---:",) * (len(_HEADER) - 2), *rows]
            lines += ["", f"## {title}", "", *(f"| {' | '.join(row)} |" for row in table)]
    return "\n".join(lines) + "\n"


def draw(trials: Sequence[Trial], max_loss: float, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 5), dpi=110, layout="constrained")
    axes = figure.subplots()
    methods = dict.fromkeys(trial.method for trial in trials[1:] if not trial.held_out)
    for index, method in enumerate(methods):
        points = [(trial.speedup, trial.loss * 100) for trial in trials if trial.method == method]
        axes.plot(*zip(*points, strict=True), marker="os^D"[index // 10 % 4], markersize=4, label=method)
    axes.axhline(max_loss * 100, color="grey", linestyle="--", label="budget")
    axes.set_yscale("symlog")
    axes.yaxis.set_major_formatter("{x:g}%")
    axes.set(xlabel="Speed-up of a first token and a reply", ylabel="Rise in perplexity")
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right upper", frameon=False, fontsize="small")
    figure.savefig(path)
