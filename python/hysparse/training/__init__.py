"""HySparse models in PyTorch. Needs the `train` extra. Importing this registers them with Transformers."""

from hysparse.training.attention import selecting_attention, sparse_attention, window_attention
from hysparse.training.config import HySparseConfig
from hysparse.training.model import HySparseForCausalLM, HySparseModel
from hysparse.training.recipe import read_recipe
from hysparse.training.run import train
from hysparse.training.trainer import Trainer

__all__ = [
    "HySparseConfig",
    "HySparseForCausalLM",
    "HySparseModel",
    "Trainer",
    "read_recipe",
    "selecting_attention",
    "sparse_attention",
    "train",
    "window_attention",
]
