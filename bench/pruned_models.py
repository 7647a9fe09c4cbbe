"""Times checkpoints on the CPU, on one thread, and prints a Markdown table. FOLDER+int4 quantises on loading."""

import argparse
import contextlib
import time

import hysparse

PROMPT, STEPS, ROUNDS = 128, 12, 2


def rates(engine: hysparse.Engine) -> tuple[float, float]:
    """Tokens for each second of this process's CPU time, which other programs disturb less than the clock."""
    start = time.process_time()
    engine.generate(list(range(PROMPT)), max_tokens=1)
    middle = time.process_time()
    engine.generate([0], max_tokens=STEPS, ignore_eos=True)
    return PROMPT / (middle - start), STEPS / (time.process_time() - middle)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", metavar="FOLDER")
    with contextlib.ExitStack() as stack:
        engines = {}
        for name in parser.parse_args().models:
            folder, _, quantize = name.partition("+")
            formats = {"quantize": quantize or "none", "group_size": 128}
            engine = hysparse.Engine(folder, device="cpu", threads=1, reuse="off", **formats)
            engines[name] = stack.enter_context(engine)
        rounds = [{name: rates(engine) for name, engine in engines.items()} for _ in range(ROUNDS)]
        print("| Model | Weights, MB | Prefill, tokens/s | Decode, tokens/s |\n|---|---|---|---|")
        for name, engine in engines.items():
            prefill, decode = (max(each[name][phase] for each in rounds) for phase in range(2))
            print(f"| {name} | {engine.info.weight_bytes / 1e6:.0f} | {prefill:.0f} | {decode:.1f} |")


if __name__ == "__main__":
    main()
