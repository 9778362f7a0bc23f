"""Masks that a model chose from its own activations, as top-k and sparse attention do.

Elsewhere, a key that no query sees is padding, and its query is left out. A chosen mask also hides keys that
merely lost, so it cannot tell padding. The masks that went into it can, and are kept with it.
"""

from collections.abc import Callable, Container, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ...records import HIDDEN

_RANKINGS = frozenset({"topk", "sort", "argsort", "argmax", "kthvalue"})
_COMPARISONS = frozenset({"gt", "ge", "lt", "le"})
_SELECTIONS = frozenset({"getitem", "gather", "index_select", "to", "type_as", "expand_as"})  # from the first
# What builds an additive mask. Any other float is an activation again.
_ADDITIVE = _SELECTIONS | {
    *("scatter", "masked_fill", "where", "setitem", "add", "radd", "iadd", "sub", "rsub", "mul", "rmul"),
    *("float", "log", "minimum", "clamp", "cat", "pad", "clone", "contiguous", "view", "reshape", "flatten"),
    *("squeeze", "unsqueeze", "expand", "repeat", "repeat_interleave", "transpose", "permute"),
}
_MAX_MASKS = 4  # kept for each tensor, the latest ones, to bound the memory


class ChosenMasks:
    """The tensors that follow from a choice, each with the masks that it was combined with."""

    def __init__(self) -> None:
        self._known = WeakIdKeyDictionary()

    def record(
        self, name: str, args: tuple[Any, ...], result: Any, projected: Container[Any], scores: Container[Any]
    ) -> None:
        """Note an operation that makes a choice from projections or scores, or builds on an earlier one."""
        ranks = name in _RANKINGS
        if ((ranks or name in _COMPARISONS) and args[0] in scores) or (ranks and args[0] in projected):
            for tensor in result if isinstance(result, tuple) else (result,):
                self._known[tensor] = ()
            return
        if not len(self._known) or not args:
            return
        result = args[0] if name == "setitem" else result
        if not isinstance(result, Tensor) or (result.is_floating_point() and name not in _ADDITIVE):
            return
        if name.startswith("new_") or name.endswith("_like"):
            return
        given = self.fixed_parts(_tensors(args[:1] if name in _SELECTIONS else args))
        if given is not None:
            masks = [x for x in given if x is not result and x not in projected and not x.requires_grad]
            self._known[result] = tuple(masks[-_MAX_MASKS:])

    def fixed_parts(self, parts: Iterable[Tensor]) -> list[Tensor] | None:
        """Return the masks that went into these tensors and were not chosen. None if nothing was chosen."""
        found = [(part, self._known.get(part)) for part in parts]
        if all(masks is None for _, masks in found):
            return None
        return [x for part, masks in found for x in ((part,) if masks is None else masks) if x.ndim > 1]


def hide_padding(
    mask: Tensor, given: list[Tensor], arrange: Callable[[Tensor], Tensor], same_tokens: bool | Tensor
) -> Tensor:
    """Return a chosen mask [B, H, T, S] in which padded queries see nothing, and so are not counted.

    ``arrange`` gives the ``given`` masks these axes. Nothing says whether their True shows or hides a key, or
    that they are masks at all, so a reading counts only if ``mask`` hides all that it does.
    """
    if same_tokens is False:
        return mask
    hidden = ~mask if mask.dtype == torch.bool else mask <= HIDDEN
    fixed = hidden.new_zeros(1, 1, 1, 1)
    for part in given:
        try:
            part = arrange(part)
        except RuntimeError:  # it does not broadcast to the mask
            continue
        for reading in [part <= HIDDEN] if part.is_floating_point() else [part == 0, part != 0]:
            fixed = fixed | (reading & (hidden[..., : reading.shape[3]] | ~reading).all())
    padded = fixed.all(2).unsqueeze(3) & same_tokens
    return mask & ~padded if mask.dtype == torch.bool else torch.where(padded, -torch.inf, mask)


def _tensors(args: tuple[Any, ...]) -> Iterable[Tensor]:
    values = (x for arg in args for x in (arg if isinstance(arg, (tuple, list)) else (arg,)))
    return (x for x in values if isinstance(x, Tensor))
