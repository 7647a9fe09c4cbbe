"""The rise in perplexity over bf16 of `--quantize int4` and of a GGUF of the same model, on the same tokens."""

import argparse
import difflib
import inspect
import math
import statistics
from pathlib import Path

import hysparse
from hysparse.text.documents import language_reference

WINDOW = 512
TEXTS = {
    "manual": language_reference(),
    "licence": Path("/usr/share/common-licenses/GPL-3").read_text(encoding="utf-8"),
    "argparse": inspect.getsource(argparse)[3000:],
    "difflib": inspect.getsource(difflib),
}


def score(model, windows, **options):
    with hysparse.Engine(model, dtype="bf16", reuse="off", **options) as engine:
        logprobs = []
        for text in TEXTS.values():
            ids = engine.tokenizer.encode(text)
            for start in range(0, windows * WINDOW, WINDOW):
                output = engine.generate(ids[start : start + WINDOW], max_tokens=1, prompt_logprobs=True)
                logprobs += [token.logprob for token in output.prompt_logprobs]
        return logprobs, engine.info.weight_bytes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("gguf")
    parser.add_argument("--windows", type=int, default=2, help="from each text")
    arguments = parser.parse_args()
    exact, _ = score(arguments.model, arguments.windows)
    for name, model, options in ("int4", arguments.model, {"quantize": "int4"}), ("GGUF", arguments.gguf, {}):
        logprobs, size = score(model, arguments.windows, quantize_activations=True, **options)
        losses = [before - after for before, after in zip(exact, logprobs, strict=True)]
        rise, error = math.expm1(statistics.fmean(losses)), statistics.stdev(losses) / math.sqrt(len(losses))
        print(f"{name}: {size / 1e6:,.0f} MB, {rise:+.1%} ± {100 * error:.1f}", flush=True)


if __name__ == "__main__":
    main()
