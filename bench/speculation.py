"""The decode rate with speculation and without, in turns on the same prompts.

edit: rewrite a file of 100 lines with a small change. json: the same as a string in an object that a grammar enforces.
repeat: repeat a passage. prose: write a story, sampled.
"""

import argparse
import contextlib
import inspect
import json
import statistics
import textwrap
import time
from pydoc_data.topics import topics

import hysparse
from hysparse.server.conversation import Settings
from hysparse.server.grammar import Constraint
from hysparse.server.masks import Masks
from hysparse.server.vocabulary import Vocabulary

SOURCE = "".join(inspect.getsource(textwrap.TextWrapper._wrap_chunks).splitlines(keepends=True)[:100])
EDIT = f"```python\n{textwrap.dedent(SOURCE)}```\nRename `indent` to `margin`, and write the whole file again."
SCHEMA = {"type": "object", "properties": {"file": {"type": "string"}}, "required": ["file"]}
SUBJECTS = ["a lighthouse", "a violin", "a glacier", "a bakery", "a comet", "a library", "a ferry", "an orchard"]


def prompt_for(engine, task, index):
    if task == "repeat":
        passage = " ".join(topics["objects"].split()[:250])
        return f"{passage}\n\n{passage}\n\n"
    text = f"Write a long story about {SUBJECTS[index % len(SUBJECTS)]}." if task == "prose" else EDIT
    text += ' Answer with a JSON object whose "file" is all of the new code.' if task == "json" else ""
    return engine.encode([{"role": "user", "content": text}], think=False)


def read(stream, masks):
    if masks:
        stream.allow(*masks.next())
    for output in stream:
        if masks and output.tokens and not output.finish_reason:
            masks.advance([token.id for token in output.tokens])
            allowed = masks.next(output.guesses)
            stream.allow(*allowed) if allowed else stream.finish()
        yield output


def decode(engine, task, batch, tokens, vocabulary):
    """The replies, their usage, and tokens a second from when all of a batch have begun."""
    masks = None
    if task == "json":
        constraint = Constraint(vocabulary.guidance, f"start: %json {json.dumps(SCHEMA)}")
        masks = Masks(constraint, Settings(hysparse.Sampling()), engine.eos_tokens, engine.info.vocab_size)
    streams = [
        engine.stream(
            prompt_for(engine, task, index),
            max_tokens=tokens,
            ignore_eos=task == "prose",
            masked=masks is not None,
            sampling=hysparse.Sampling(temperature=0.8 if task == "prose" else 0, repetition_penalty=1, seed=index),
        )
        for index in range(batch)
    ]
    readers = [read(stream, masks) for stream in streams]
    openings = [[next(part for part in reader if part.tokens)] for reader in readers]
    for opening, stream in zip(openings[:-1], streams, strict=False):
        opening += filter(None, [stream.poll(0)])
    start = time.perf_counter()
    rests = [list(reader) for reader in readers]
    rate = sum(len(part.tokens) for rest in rests for part in rest) / (time.perf_counter() - start)
    return [hysparse.Output.join(opening + rest) for opening, rest in zip(openings, rests, strict=True)], rate


def compare(engines, task, batch, arguments):
    vocabulary = Vocabulary(engines[0])
    runs = [
        [decode(engine, task, batch, arguments.tokens, vocabulary) for engine in engines]
        for _ in range(arguments.repeats)
    ]
    (plain, _), (guessed, _) = runs[-1]
    same = sum(one.text == other.text for one, other in zip(plain, guessed, strict=True))
    return {
        "task": task,
        "batch": batch,
        "tokens": sum(len(output.tokens) for output in guessed),
        "guesses": sum(output.usage.drafted_tokens for output in guessed),
        "right": sum(output.usage.accepted_tokens for output in guessed),
        "off_per_s": round(statistics.median(off for (_, off), _ in runs), 1),
        "on_per_s": round(statistics.median(on for _, (_, on) in runs), 1),
        "gain": round(statistics.median(on / off for (_, off), (_, on) in runs), 2),
        "same_replies": f"{same}/{batch}",
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("tasks", nargs="+", metavar="TASK[:BATCH]")
    parser.add_argument("--tokens", type=int, default=1024)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--quantize-activations", action="store_true")
    arguments = parser.parse_args()
    options = {"dtype": arguments.dtype, "quantize_activations": arguments.quantize_activations, "memory": 2 << 30}
    with contextlib.ExitStack() as stack:
        engines = [
            stack.enter_context(hysparse.Engine(arguments.model, speculation=each, **options)) for each in ("off", "on")
        ]
        print(engines[0].info.device_name)
        for task, _, batch in (each.partition(":") for each in arguments.tasks):
            print(json.dumps(compare(engines, task, int(batch or 1), arguments)), flush=True)


if __name__ == "__main__":
    main()
