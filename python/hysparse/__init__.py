"""Inference for HySparse2 and other long-context language models."""

from hysparse._native import ScoredToken, Usage
from hysparse.engine import Engine
from hysparse.error import Error
from hysparse.options import EngineOptions, Sampling
from hysparse.stream import Output, Stream
from hysparse.text.tokenizer import Tokenizer

__all__ = ["Engine", "EngineOptions", "Error", "Output", "Sampling", "ScoredToken", "Stream", "Tokenizer", "Usage"]


def __getattr__(name: str) -> str:
    if name != "__version__":
        raise AttributeError(f"module 'hysparse' has no attribute {name!r}")
    from importlib.metadata import version  # slow to import

    return version("hysparse")
