"""The first token after the first tool result of a long history is cleared: spliced, and with prefix reuse.

    python bench/splice.py --context 16k [--questions 12] [NAME=VALUE]...

NAME=VALUE is an engine option, such as model=DIR or quantize=int4. The history is that of `hysparse eval --task edits`.
"""

import argparse
import ast
import contextlib
import time

from hysparse import Engine
from hysparse.cli.options import parse_tokens
from hysparse.evals.edits import answer, encoder, fit_history
from hysparse.evals.histories import source_files


def option(text: str) -> tuple[str, object]:
    name, _, value = text.partition("=")
    with contextlib.suppress(ValueError, SyntaxError):
        return name, ast.literal_eval(value)
    return name, value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--context", type=parse_tokens, default="16k")
    parser.add_argument("--questions", type=int, default=0, help="about facts that both sides then still have")
    parser.add_argument("options", nargs="*", type=option)
    arguments = parser.parse_args()
    with Engine(**dict(arguments.options), reuse="splice", repair="off") as engine:
        encode = encoder(engine)
        history = fit_history("0", source_files([]), arguments.context, encode)
        cleared = history.before.cleared(0)
        quizzes = [quiz for quiz in history.quizzes if quiz.kind == "kept"][: arguments.questions]
        print(engine.options.model_name, "on", engine.info.device_name, flush=True)
        # With `full_compute`, a request takes only the exact prefix.
        for name, version in (("cold", history.before), ("splice", cleared), ("prefix", cleared)):
            exact = name != "splice"
            prompt, start = encode(version.asked(history.quizzes[0])), time.perf_counter()
            usage = engine.generate(prompt, max_tokens=1, full_compute=exact).usage
            seconds, computed = time.perf_counter() - start, usage.prompt_tokens - usage.cached_tokens
            print(f"{name}: {seconds:.3f} s, {computed:,} of {usage.prompt_tokens:,} tokens computed", flush=True)
            if quizzes and version is cleared:
                replies = [answer(engine, encode(cleared.asked(quiz)), quiz, full_compute=exact) for quiz in quizzes]
                right = sum(quiz.score(reply) for quiz, reply in zip(quizzes, replies, strict=True))
                print(f"{name}: {right:.0f} of {len(quizzes)} answers right", flush=True)


if __name__ == "__main__":
    main()
