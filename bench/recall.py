"""How often the default model finds a fact, among eight hidden in real source code.

python bench/recall.py --context 2k,32k --questions 96 --kv-dtype fp8
"""

import json
import random
import time
from typing import Annotated

import typer

from hysparse import Engine, EngineOptions
from hysparse.bench.haystack import Fact, hide
from hysparse.cli.options import parse_tokens, with_settings

FACTS = 8


def count_correct(engine: Engine, length: int, questions: int, seed: int) -> int:
    """Every fact of a text is asked for. Only the first question reads the text: the others reuse its cache."""
    rng = random.Random(f"{seed} {length}")
    correct = 0
    for asked in range(0, questions, FACTS):
        facts = [Fact.invent(rng) for _ in range(FACTS)]
        text = hide(facts, length, rng)
        for fact in facts[: questions - asked]:
            reply = engine.generate([{"role": "user", "content": f"{text}\n{fact.question}"}], max_tokens=48)
            correct += reply.text == fact.sentence
    return correct


def recall(
    options: EngineOptions,
    context: Annotated[str, typer.Option(help="Lengths of text, such as 2k,1M.")] = "2k,32k",
    questions: Annotated[int, typer.Option(min=1, help="For each length.")] = 48,
    seed: int = 0,
) -> None:
    """Print one line of JSON for each length. An answer is correct if it is exactly the fact's sentence."""
    lengths = [parse_tokens(each) for each in context.split(",")]
    with Engine(options) as engine:
        for length in lengths:
            start = time.perf_counter()
            row = {"context": length, "correct": count_correct(engine, length, questions, seed), "questions": questions}
            row |= {"device": engine.info.device_name, "seconds": round(time.perf_counter() - start, 1)}
            print(json.dumps(row), flush=True)


if __name__ == "__main__":
    typer.run(with_settings(recall))
