"""The time that a skipping policy saves on real text, in turns with the exact engine. Nothing is guessed."""

import argparse
import json
import statistics
from itertools import islice
from pathlib import Path

import hysparse
from hysparse.cli.options import parse_tokens
from hysparse.text.documents import read_documents


def seconds(engine, prompt, tokens):
    """To the first token, and for each later one."""
    usage = engine.generate(prompt, max_tokens=tokens + 1, ignore_eos=True).usage
    return usage.prefill_seconds, usage.decode_seconds / tokens


def compare(engines, documents, length, tokens):
    prompts = [each.encode(engines[0].tokenizer)[: length - tokens - 1] for each in documents]
    runs = [[seconds(engine, prompt, tokens) for engine in engines] for prompt in prompts]
    row = {"length": length, "prompt_tokens": min(map(len, prompts))}
    for index, name in enumerate(("first_token", "later_token")):
        pairs = [(exact[index], own[index]) for exact, own in runs]
        row[f"{name}_ms"] = [round(1000 * statistics.median(side), 3) for side in zip(*pairs, strict=True)]
        row[f"{name}_saved"] = round(1 - statistics.median(own / exact for exact, own in pairs), 3)
    return row


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("policy")
    parser.add_argument("data", type=Path, help="JSONL whose texts are at least as long as the lengths")
    parser.add_argument("lengths", nargs="+", type=parse_tokens)
    parser.add_argument("--samples", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--quantize-activations", action="store_true")
    arguments = parser.parse_args()
    options = {"dtype": arguments.dtype, "quantize_activations": arguments.quantize_activations}
    options |= {"speculation": "off", "reuse": "off", "memory": 8 << 30}
    documents = list(islice(read_documents([arguments.data]), arguments.samples))
    with (
        hysparse.Engine(arguments.model, **options) as exact,
        hysparse.Engine(arguments.model, policy=arguments.policy, **options) as own,
    ):
        print(exact.info.device_name)
        compare([exact, own], documents[:1], 256, 2)
        for length in arguments.lengths:
            print(json.dumps(compare([exact, own], documents, length, arguments.tokens)), flush=True)


if __name__ == "__main__":
    main()
