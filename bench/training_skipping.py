"""Training for skipping beside plain training: small models over bytes, on the source of Python's library.

python bench/training_skipping.py train DIR [VARIANT...]    # on a GPU
python bench/training_skipping.py judge DIR                 # through the engine, on modules left out of training
"""

import argparse
import json
import math
import sysconfig
import tempfile
from pathlib import Path

import hysparse

LAYERS = ["sliding_attention", "full_attention", "sliding_attention", "full_attention", "sparse_attention"]
VARIANTS = {
    "plain": [],
    "plain-seed-1": ["seed=1"],
    "predictor": ["skipping.predictor={rank: 32, threshold: 0.5, l1: 0.1}"],
    "channels": ["skipping.channels.keep=0.25"],
    "narrow": ["model.intermediate_size=128"],
    "sparse-gradients": ["skipping.sparse_gradients=true"],
}
LIBRARY = Path(sysconfig.get_path("stdlib"))
HELD_OUT = ("asyncio/base_events.py", "email/message.py", "http/client.py", "logging/handlers.py")


def train(folder, variant):
    from hysparse import training
    from hysparse.training.recipe import make_recipe

    shape = {"hidden_size": 128, "intermediate_size": 512, "num_attention_heads": 2, "sparse_top_k": 64}
    fields = {
        "output": str(folder / variant),
        "data": {"files": [str(LIBRARY / "*.py")]},
        "model": shape | {"layer_types": LAYERS, "kv_bridge": {3: 1}, "sliding_window": 64, "vocab_size": 264},
        "stages": [{"steps": 600, "length": 512, "batch": 16}],
        "cuda_graph": True,
        "log_every": 100,
        "save_dtype": "bfloat16",
    }
    print(variant, training.train(make_recipe(fields, VARIANTS[variant]))[-1])


def perplexity(model, **options):
    texts = [(LIBRARY / name).read_text() for name in HELD_OUT]
    with hysparse.Engine(str(model), reuse="off", **options) as engine:
        pieces = [engine.tokenizer.encode(text[at : at + 512]) for text in texts for at in range(0, 16384, 512)]
        outputs = [engine.generate(piece, max_tokens=1, prompt_logprobs=True) for piece in pieces]
    logprobs = [token.logprob for output in outputs for token in output.prompt_logprobs]
    return math.exp(-sum(logprobs) / len(logprobs))


def judge(folder, variant):
    if variant != "predictor":
        print(f"{variant}: {perplexity(folder / variant):.3f}")
        return
    with tempfile.TemporaryDirectory() as temporary:
        trace, policy = Path(temporary, "trace.jsonl"), Path(temporary, "policy.yaml")
        result = perplexity(folder / variant, policy=str(folder / variant / "policy.yaml"), trace=str(trace))
        lines = [json.loads(line) for line in trace.read_text().splitlines()]
        skipped = sum(line["skipped_neurons"] * line["rows"] for line in lines) / sum(line["rows"] for line in lines)
        print(f"predictor: {result:.3f}, skipping {skipped:.1%}; without its policy {perplexity(folder / variant):.3f}")
        policy.write_text(f"ffn: {{top_k_share: {1 - skipped}, max_neuron_skip_ratio: 1, prefill: true}}")
        print(f"plain, skipping as many by its gate: {perplexity(folder / 'plain', policy=str(policy)):.3f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("action", choices=["train", "judge"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("variants", nargs="*", default=list(VARIANTS))
    arguments = parser.parse_args()
    for variant in arguments.variants:
        (train if arguments.action == "train" else judge)(arguments.folder, variant)


if __name__ == "__main__":
    main()
