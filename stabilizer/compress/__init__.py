"""Smaller KV caches and fewer layers for Hugging Face decoders, guided by q-similarity (arXiv 2601.21709)."""

from importlib.util import find_spec

if find_spec("transformers") is None:
    raise ModuleNotFoundError(
        "stabilizer.compress needs transformers: pip install transformers",
        name="transformers",
    )

from .eviction import kv_budget
from .pruning import prune_layers, rank_layers

__all__ = ["kv_budget", "prune_layers", "rank_layers"]
