"""QK-clip: find the rows that make each head's logits, and scale them down where the logits pass a limit."""

from .clipping import Clipping

__all__ = ["Clipping"]
