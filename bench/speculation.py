"""Acceptance and decode rate with and without speculation, for a model with a multi-token-prediction layer.

Prompts are evenly spaced stretches of a text that the model was not trained on. With no text, the model is a
config.json and gets random weights: guesses are then wrong, and the speed-up is that of the worst case.
"""

import argparse
import contextlib
import json
import statistics
import time
from pathlib import Path

import hysparse


def decode(engine, prompts, batch, temperature, arguments):
    """The replies, their usage, and tokens a second from when all of a batch have begun."""
    clock = time.process_time if arguments.cpu_time else time.perf_counter
    outputs, tokens, seconds = [], 0, 0
    for first in range(0, len(prompts), batch):
        streams = [
            engine.stream(
                prompt,
                max_tokens=arguments.tokens,
                ignore_eos=True,
                sampling=hysparse.Sampling(temperature=temperature, seed=seed),
            )
            for seed, prompt in enumerate(prompts[first : first + batch], first)
        ]
        openings = [[next(part for part in stream if part.tokens)] for stream in streams]
        for opening, stream in zip(openings, streams, strict=True):
            opening += filter(None, [stream.poll(0)])
        start = clock()
        rests = [list(stream) for stream in streams]
        seconds += clock() - start
        tokens += sum(len(part.tokens) for rest in rests for part in rest)
        outputs += [hysparse.Output.join(opening + rest) for opening, rest in zip(openings, rests, strict=True)]
    replies = [[token.id for token in output.tokens] for output in outputs]
    return replies, [output.usage for output in outputs], tokens / seconds


def compare(engines, prompts, batch, temperature, arguments):
    runs = [
        [decode(engine, prompts, batch, temperature, arguments) for engine in engines] for _ in range(arguments.repeats)
    ]
    (plain, _, _), (guessed, usages, _) = runs[-1]
    off, on = (statistics.median(rate for _, _, rate in each) for each in zip(*runs, strict=True))
    regrouped, _, _ = decode(engines[0], prompts, len(prompts) if batch == 1 else 1, temperature, arguments)
    drafted = sum(usage.drafted_tokens for usage in usages)
    return {
        "batch": batch,
        "temperature": temperature,
        "acceptance": round(sum(usage.accepted_tokens for usage in usages) / drafted, 3) if drafted else None,
        "off_per_s": round(off, 1),
        "on_per_s": round(on, 1),
        "speedup": round(on / off, 2),
        "same_replies": count_same(plain, guessed),
        "same_at_another_batch_size": count_same(plain, regrouped),  # both without speculation
    }


def count_same(replies, others):
    return f"{sum(a == b for a, b in zip(replies, others, strict=True))}/{len(replies)}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("text", type=Path, nargs="?")
    parser.add_argument("--context", type=int, default=256)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--prompts", type=int, default=8)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--batch", type=int, nargs="+", default=[1])
    parser.add_argument("--temperature", type=float, nargs="+", default=[0, 0.8])
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--quantize", default="none")
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine, with --threads 1")
    arguments = parser.parse_args()
    with contextlib.ExitStack() as stack:
        options = {name: getattr(arguments, name) for name in ("dtype", "threads", "quantize")}
        options["random_weights"] = arguments.text is None
        engines = [
            stack.enter_context(hysparse.Engine(arguments.model, speculation=each, **options)) for each in ("off", "on")
        ]
        print(engines[0].info.device_name)
        if arguments.text:
            ids = engines[0].tokenizer.encode(arguments.text.read_text(encoding="utf-8"))
        else:
            ids = range(engines[0].info.vocab_size)
        for batch in arguments.batch:
            count = max(batch, arguments.prompts)
            starts = [(len(ids) - arguments.context) * index // count for index in range(count)]
            prompts = [ids[start : start + arguments.context] for start in starts]
            for temperature in arguments.temperature:
                print(json.dumps(compare(engines, prompts, batch, temperature, arguments)), flush=True)


if __name__ == "__main__":
    main()
