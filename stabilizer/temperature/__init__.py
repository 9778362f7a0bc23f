"""Attention temperature: setting it, ways to choose its value without training, and the theory behind it."""

from . import theory
from .applying import attention_temperature
from .entropy import for_entropy, for_length, yarn
from .searching import SearchResult, moment_estimate, search

__all__ = [
    "SearchResult",
    "attention_temperature",
    "for_entropy",
    "for_length",
    "moment_estimate",
    "search",
    "theory",
    "yarn",
]
