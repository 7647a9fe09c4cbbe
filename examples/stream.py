"""Generate, stream and cancel from Python."""

import hysparse

notes = "The port for billing is 48213.\nThe owner for search is platform.\n"


def ask(question: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": notes + question}]


with hysparse.Engine() as engine:  # or hysparse.Engine("HuggingFaceTB/SmolLM2-135M-Instruct", device="cpu")
    print(engine.generate(ask("What is the port for billing?")).text)

    for output in engine.stream(ask("What is the owner for search?")):
        print(output.text, end="", flush=True)
    print()

    stream = engine.stream([1, 2, 3], max_tokens=None, ignore_eos=True)
    stream.cancel()
    print(stream.result().finish_reason)
