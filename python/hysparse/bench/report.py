"""A benchmark's results, and how they read in a table."""

from dataclasses import dataclass
from typing import Any

from hysparse.units import scaled


@dataclass
class Report:
    """Names in `rows` end in their unit: `_s`, `_per_s`, `_bytes`, or `_share` for a fraction."""

    model: str
    random_weights: bool
    device: str
    settings: dict[str, Any]
    limits: dict[str, float]
    rows: list[dict[str, Any]]

    def title(self) -> str:
        chosen = [f"{name} {value}" for name, value in self.settings.items() if value and value not in ("auto", "none")]
        return f"{self.model}{', random weights,' if self.random_weights else ''} on {self.device}: {', '.join(chosen)}"

    def table(self) -> tuple[list[str], list[list[str]]]:
        columns = list(dict.fromkeys(name for row in self.rows for name in row))
        header = [name.replace("_per_s", "/s").removesuffix("_s").removesuffix("_bytes") for name in columns]
        cells = [[_cell(name, row.get(name)) for name in columns] for row in self.rows]
        return [name.replace("_", " ") for name in header], cells

    def about_limits(self) -> str:
        flops, traffic = scaled(self.limits["flops_per_s"], "FLOP/s"), scaled(self.limits["bytes_per_s"], "B/s")
        return f"Shares are of limits measured in this run: {flops} in a matrix product, {traffic} in a copy."


def _cell(name: str, value: object) -> str:
    if not isinstance(value, int | float):
        return str(value or "")
    if name.endswith("_bytes"):
        return scaled(value, "B")
    if name.endswith("_share"):
        return f"{value:.1%}"
    if name.endswith("_per_s"):
        return scaled(value)
    if name.endswith("_s"):
        return f"{value:.3f} s"
    return f"{value:,}" if isinstance(value, int) else f"{value:.2f}"
