"""What kind of head each one is, after TAPPA (arXiv 2601.21709). The monitor uses none of this."""

from .describing import LayerHeads, describe
from .rope import Rope

__all__ = ["LayerHeads", "Rope", "describe"]
