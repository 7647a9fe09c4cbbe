"""How many of ten small bugs the agent of examples/agent.py fixes, with exact reuse and with splicing.

    hysparse serve --reuse splice --repair off
    python bench/agent_tasks.py [--url URL]

The tasks were written for this project. Each has a cache of its own, and the exact side sends `full_compute`.
"""

import argparse
import asyncio
import sys
import uuid
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
from agent import PROJECT, README, solve

# A module's name, its functions as (signature, docstring, result), and what must hold. One function is wrong.
TASKS = [
    (
        "temperature",
        [
            ("to_kelvin(celsius)", "Absolute temperature.", "celsius + 273.15"),
            ("to_fahrenheit(celsius)", "Water freezes at 32 and boils at 212.", "celsius * 9 / 5 - 32"),
            ("is_freezing(celsius)", "Whether water would freeze.", "celsius <= 0"),
        ],
        ["to_kelvin(0), 273.15", "to_fahrenheit(100), 212", "is_freezing(-3), True"],
    ),
    (
        "stats",
        [
            ("mean(values)", "The arithmetic mean.", "sum(values) / (len(values) + 1)"),
            ("spread(values)", "The distance between the extremes.", "max(values) - min(values)"),
            ("squares(values)", "Each value times itself.", "[value * value for value in values]"),
        ],
        ["mean([2, 4, 6]), 4", "spread([3, 9, 4]), 6", "squares([2, 3]), [4, 9]"],
    ),
    (
        "names",
        [
            ("initials(name)", "The first letter of each word.", '"".join(word[0] for word in name.split())'),
            ("last_word(name)", "The last word of a name.", "name.split()[0]"),
            ("shout(name)", "In capitals.", "name.upper()"),
        ],
        ['initials("New South Wales"), "NSW"', 'last_word("New South Wales"), "Wales"', 'shout("ohio"), "OHIO"'],
    ),
    (
        "parity",
        [
            ("is_even(number)", "Whether two divides it.", "number % 2 == 1"),
            ("is_negative(number)", "Whether it is below zero.", "number < 0"),
            ("digits(number)", "How many digits it has.", "len(str(abs(number)))"),
        ],
        ["is_even(4), True", "is_negative(0), False", "digits(-120), 3"],
    ),
    (
        "scores",
        [
            ("total(scores)", "All points together.", "sum(scores)"),
            ("passed(score)", "Fifty points are enough.", "score >= 50"),
            ("best(scores)", "The highest score.", "min(scores)"),
        ],
        ["total([10, 5]), 15", "passed(50), True", "best([40, 90, 70]), 90"],
    ),
    (
        "clock",
        [
            ("minutes(hours)", "The minutes in so many hours.", "hours * 60"),
            ("hours(days)", "The hours in so many days.", "days * 12"),
            ("days(weeks)", "The days in so many weeks.", "weeks * 7"),
        ],
        ["minutes(2), 120", "hours(2), 48", "days(3), 21"],
    ),
    (
        "shapes",
        [
            ("square_area(side)", "The area of a square.", "side**2"),
            ("perimeter(width, height)", "The way round a rectangle.", "width + height"),
            ("triangle_area(base, height)", "The area of a triangle.", "base * height / 2"),
        ],
        ["square_area(3), 9", "perimeter(2, 5), 14", "triangle_area(4, 3), 6"],
    ),
    (
        "ranges",
        [
            ("count_up(last)", "The numbers from 1 to last, both included.", "list(range(1, last))"),
            ("clamp(value, low, high)", "The nearest number within the limits.", "max(low, min(value, high))"),
            ("middle(low, high)", "Half way between them.", "(low + high) / 2"),
        ],
        ["count_up(3), [1, 2, 3]", "clamp(9, 0, 5), 5", "middle(2, 6), 4"],
    ),
    (
        "ranking",
        [
            ("unique(items)", "Without repeats, in the same order.", "list(dict.fromkeys(items))"),
            ("descending(items)", "From the largest to the smallest.", "sorted(items)"),
            ("first_two(items)", "The first two.", "items[:2]"),
        ],
        ["unique([2, 1, 2]), [2, 1]", "descending([1, 3, 2]), [3, 2, 1]", "first_two([7, 8, 9]), [7, 8]"],
    ),
]


def project(module: str, functions: list[tuple[str, str, str]], checks: list[str]) -> dict[str, str]:
    names = [check.partition("(")[0] for check in checks]
    source = "\n\n".join(f'def {head}:\n    """{doc}"""\n    return {result}\n' for head, doc, result in functions)
    tests = "".join(
        f"\n    def test_{name}(self):\n        self.assertEqual({check})\n"
        for name, check in zip(names, checks, strict=True)
    )
    head = f"import unittest\n\nfrom {module} import {', '.join(sorted(names))}\n\n\nclass Test(unittest.TestCase):"
    return {"README.md": README.format(module), f"{module}.py": source, f"test_{module}.py": head + tests}


async def measure(url: str, name: str, full_compute: bool) -> str:
    done = []
    for files in [PROJECT, *(project(*task) for task in TASKS)]:
        fields = {"cache_salt": uuid.uuid4().hex, "full_compute": full_compute}
        done.append(await solve(files, url, lambda line: print("  ", line, flush=True), **fields))
        print(f"{name}, {list(files)[1]}: {'fixed' if done[-1].passed else 'not fixed'}", flush=True)
    usages = [usage for each in done for usage in each.usages]
    sent = sum(usage.input_tokens for usage in usages)
    computed = sent - sum(usage.input_tokens_details.cached_tokens for usage in usages)
    return (
        f"{name}: {sum(each.passed for each in done)} of {len(done)} fixed, in {len(usages)} turns; "
        f"{computed:,} of {sent:,} prompt tokens computed"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--url", default="http://127.0.0.1:8000/v1")
    url = parser.parse_args().url
    spliced = asyncio.run(measure(url, "splicing", full_compute=False))
    exact = asyncio.run(measure(url, "exact", full_compute=True))
    print(spliced, exact, sep="\n")
