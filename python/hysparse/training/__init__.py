"""HySparse models in PyTorch. Needs the `train` extra. Importing this registers them with Transformers."""

from hysparse.training.attention import selecting_attention, sparse_attention, window_attention
from hysparse.training.config import HySparseConfig
from hysparse.training.model import HySparseForCausalLM, HySparseModel

__all__ = [
    "HySparseConfig",
    "HySparseForCausalLM",
    "HySparseModel",
    "selecting_attention",
    "sparse_attention",
    "window_attention",
]
