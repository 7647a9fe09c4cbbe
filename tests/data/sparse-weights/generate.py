"""Writes a folder of tiny pruned checkpoints in today's layout: python generate.py version-N.

Each expected.json holds Transformers' log-probabilities for the same weights, from their dense form.
"""

import json
import sys
import tempfile
from pathlib import Path

import torch
import transformers

sys.path.insert(0, str(Path(__file__).parents[2] / "python"))
from test_prune import in_transformers, logprobs_of, prune

KINDS = {
    "2-4": ("two_of_four", {}),
    "4-8-int4": ("four_of_eight", {"int4": True}),
    "block-int4": ("block", {"int4": True, "sparsity": 0.6}),
}

torch.manual_seed(1)
config = transformers.LlamaConfig(
    vocab_size=64,
    hidden_size=32,
    intermediate_size=64,
    num_hidden_layers=1,
    num_attention_heads=2,
    tie_word_embeddings=True,
    initializer_range=0.2,
)
with tempfile.TemporaryDirectory() as name:
    scratch = Path(name)
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(scratch / "source")
    (scratch / "source/generation_config.json").unlink()
    for kind, (pattern, settings) in KINDS.items():
        folder = prune(scratch / "source", Path(sys.argv[1]) / kind, pattern, **settings)
        dense = prune(scratch / "source", scratch / kind, pattern, dense=True, **settings)
        (folder / "expected.json").write_text(
            json.dumps([round(x, 5) for x in logprobs_of(in_transformers(dense))]) + "\n"
        )
