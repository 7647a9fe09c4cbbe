"""Scores by the answer's depth and the prompt's length."""

import math
from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from hysparse.evals.results import Row, band_names, length_name


def draw(title: str, rows: Sequence[Row], path: Path) -> None:
    """A panel for each task. All the rows must have depths."""
    tasks = list(dict.fromkeys(row.task for row in rows))
    across = min(len(tasks), 3)
    down = math.ceil(len(tasks) / across)
    figure = Figure(figsize=(1 + 4 * across, 0.5 + 3 * down), dpi=130, layout="constrained")
    for number, task in enumerate(tasks, 1):
        columns = {length_name(row.length): row.by_depth or [] for row in rows if row.task == task}
        cells = [
            [math.nan if score is None else score for score in band] for band in zip(*columns.values(), strict=True)
        ]
        axes = figure.add_subplot(down, across, number)
        image = axes.imshow(cells, cmap="viridis", vmin=0, vmax=100, aspect="auto")
        for y, band in enumerate(cells):
            for x, score in enumerate(band):
                if not math.isnan(score):
                    axes.text(x, y, f"{score:.0f}", ha="center", va="center", color="black" if score > 50 else "white")
        axes.set_xticks(range(len(columns)), list(columns))
        axes.set_yticks(range(len(cells)), band_names())
        axes.set_title(task, parse_math=False)
        axes.set(xlabel="Length, tokens", ylabel="Depth")
    figure.colorbar(image, ax=figure.axes, label="Score")
    figure.suptitle(title, parse_math=False)
    figure.savefig(path)
