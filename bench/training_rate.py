"""Rate and peak memory of training a HySparse2 of 100M parameters on a GPU, beside a Llama of the same size."""

import argparse
import gc
import time

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from hysparse.training import HySparseConfig, HySparseForCausalLM
from hysparse.training.config import FULL, SLIDING, SPARSE
from hysparse.training.optimizer import Optimizers
from hysparse.training.recipe import Optimizer

SHAPE = {
    "vocab_size": 32768,
    "hidden_size": 768,
    "intermediate_size": 2048,
    "num_attention_heads": 6,
    "num_key_value_heads": 1,
    "head_dim": 128,
    "tie_word_embeddings": True,
}
LAYERS = [*[SLIDING] * 3, FULL, *[SLIDING] * 2, FULL, *[SPARSE] * 5]
MODELS = {
    "hysparse2": lambda: HySparseForCausalLM(HySparseConfig(layer_types=LAYERS, kv_bridge={6: 3}, **SHAPE)),
    "llama": lambda: LlamaForCausalLM(LlamaConfig(num_hidden_layers=len(LAYERS), use_cache=False, **SHAPE)),
}


def measure(make, length, steps):
    with torch.device("cuda"):
        model = make()
    optimizers = Optimizers(model, Optimizer(), model.device)
    optimizers.set_rates(0, 100)
    ids = torch.randint(SHAPE["vocab_size"], (1, length), device="cuda")
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    times = []
    for _ in range(steps + 1):
        start = time.perf_counter()
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(ids, labels=ids).loss
        loss.backward()
        optimizers.step()
        assert loss.isfinite().item()
        times.append(time.perf_counter() - start)
    return model.num_parameters(), length * steps / sum(times[1:]), torch.cuda.max_memory_allocated()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lengths", type=int, nargs="+", default=[32768, 65536, 16384])
    parser.add_argument("--steps", type=int, default=2)
    arguments = parser.parse_args()
    print(torch.cuda.get_device_name(), "PyTorch", torch.__version__)
    for length in arguments.lengths:
        for name, make in MODELS.items():
            size, rate, peak = measure(make, length, arguments.steps)
            print(f"{name}, {size / 1e6:.0f}M, {length} tokens: {rate:,.0f} tokens/s, {peak / 1e9:.1f} GB", flush=True)


if __name__ == "__main__":
    main()
