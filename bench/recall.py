"""How often the bundled model answers each kind of question, about facts hidden in real source code.

python bench/recall.py --context 2k,32k --kinds plain,absent --questions 96 --kv-dtype fp8
"""

import concurrent.futures
import functools
import json
import random
import time
from typing import Annotated

import typer

from hysparse import Engine, EngineOptions
from hysparse.bench.haystack import hide
from hysparse.bench.quizzes import KINDS
from hysparse.cli.options import parse_tokens, with_settings

USER, ASSISTANT, END = 256, 257, 258


def reply(engine: Engine, text: str, question: str) -> str:
    """The ids are those of the chat template. Spelling them out saves tokenising the text for every question."""
    return engine.generate([USER, *f"{text}\n{question}".encode(), END, ASSISTANT], max_tokens=96).text


def find_mistakes(engine: Engine, kind: str, length: int, questions: int, seed: int) -> list[dict[str, str]]:
    """Only the first question about a text reads it: the others reuse its cache."""
    rng = random.Random(f"{seed} {length} {kind}")
    mistakes = []
    while questions:
        facts, answers = KINDS[kind](rng)
        ask = functools.partial(reply, engine, hide(facts, length, rng))
        first, *others = asked = list(answers)[:questions]
        with concurrent.futures.ThreadPoolExecutor() as pool:
            replies = [ask(first), *pool.map(ask, others)]
        for question, given in zip(asked, replies, strict=True):
            if given != answers[question]:
                mistakes.append({"question": question, "expected": answers[question], "given": given})
        questions -= len(asked)
    return mistakes


def recall(
    options: EngineOptions,
    context: Annotated[str, typer.Option(help="Lengths of text, such as 2k,1M.")] = "2k,32k",
    kinds: Annotated[str, typer.Option(help=f"Kinds of question, of {','.join(KINDS)}.")] = "plain",
    questions: Annotated[int, typer.Option(min=1, help="For each length and kind.")] = 48,
    show_mistakes: bool = False,
    seed: int = 0,
) -> None:
    """Print one line of JSON for each length and kind. An answer is correct if it is exactly the expected one."""
    lengths = [parse_tokens(each) for each in context.split(",")]
    if not set(kinds.split(",")) <= set(KINDS):
        raise typer.BadParameter(f"the kinds are {', '.join(KINDS)}")
    with Engine(options.or_bundled()) as engine:
        for length in lengths:
            for kind in kinds.split(","):
                start = time.perf_counter()
                mistakes = find_mistakes(engine, kind, length, questions, seed)
                row = {"context": length, "kind": kind, "correct": questions - len(mistakes), "questions": questions}
                row |= {"device": engine.info.device_name, "seconds": round(time.perf_counter() - start, 1)}
                print(json.dumps(row | ({"mistakes": mistakes} if show_mistakes else {})), flush=True)


if __name__ == "__main__":
    typer.run(with_settings(recall))
