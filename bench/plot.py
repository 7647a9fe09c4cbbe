"""Draw several results of `hysparse bench --json` in one plot.

python bench/plot.py first-token.png hysparse2.json hybrid-swa.json
"""

import json
from pathlib import Path

import typer

from hysparse.bench.plot import draw
from hysparse.bench.report import Report


def plot(picture: Path, results: list[Path]) -> None:
    draw([Report(**json.loads(path.read_bytes())) for path in results], picture)


if __name__ == "__main__":
    typer.run(plot)
