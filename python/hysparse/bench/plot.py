"""Time to first token against context."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from hysparse.bench.report import Report


def draw(reports: Sequence[Report], path: Path) -> None:
    """One curve for each report of the lengths workload. Extrapolated parts are dashed."""
    figure = Figure(figsize=(7.5, 4.5), dpi=130, layout="constrained")
    axes = figure.subplots()
    ticks: set[int] = set()
    for report in reports:
        rows = [row for row in report.rows if "first_token_s" in row]
        measured = {row["context"]: row["first_token_s"] for row in rows if "note" not in row}
        beyond = dict(list(measured.items())[-1:]) | {r["context"]: r["first_token_s"] for r in rows if "note" in r}
        label = f"{report.model}, {report.settings['prefill']}"
        (line,) = axes.loglog(list(measured), list(measured.values()), "o-", markersize=4, label=label)
        axes.loglog(list(beyond), list(beyond.values()), "--", color=line.get_color())
        ticks |= {*measured, *beyond}
    if any(row.get("note") == "extrapolated" for report in reports for row in report.rows):
        axes.plot([], [], "--", color="grey", label="extrapolated by FLOPs")
    axes.minorticks_off()
    axes.set_xticks(sorted(ticks), [_length(tick) for tick in sorted(ticks)])
    axes.yaxis.set_major_formatter("{x:g}")
    axes.set(xlabel="Context, tokens", ylabel="Time to first token, seconds")
    axes.set_title(reports[0].device + (", random weights" if any(each.random_weights for each in reports) else ""))
    axes.grid(alpha=0.3)
    axes.legend(frameon=False)
    figure.savefig(path)


def _length(tokens: int) -> str:
    return f"{tokens / 2**20:.3g}M" if tokens >= 1000 << 10 else f"{tokens / 2**10:.3g}k"
