"""Generate, stream and cancel from Python."""

import hysparse

notes = "The port for billing is 48213.\nThe owner for search is platform.\n"


def ask(question: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": notes + question}]


with hysparse.Engine("needle-4m") as engine:  # hysparse.Engine() loads a real model, SmolLM3-3B
    print(engine.generate(ask("What is the port for billing?")).text)

    for output in engine.stream(ask("What is the owner for search?")):
        print(output.text, end="", flush=True)
    print()

    stream = engine.stream([1, 2, 3], max_tokens=None, ignore_eos=True)
    stream.cancel()
    print(stream.result().finish_reason)
