"""Read the arguments that several kinds of attention have in common."""

from typing import Any, NamedTuple

from torch import Tensor

from ..._torch import is_func_transformed
from ...distributed import is_dtensor
from ...records import Packing
from ..errors import Unmeasurable

HAND_OVER_ADVICE = "Pass the q and k that it attends with to stabilizer.observe_attention, before the kernel"
HEAD_AXIS_ADVICE = "Give the scores the axes [batch, heads, queries, keys]"
UNCLEAR_HEAD_AXIS = f"it is unclear which axis holds its heads. {HEAD_AXIS_ADVICE}"


def require_dense(*tensors: Tensor) -> None:
    """Raise `Unmeasurable` for a nested tensor, a DTensor, or one under a torch.func transform."""
    for tensor in tensors:
        if tensor.is_nested:
            raise Unmeasurable("its input is a nested (jagged) tensor. Pad the batch and pass a mask")
        if is_dtensor(tensor):
            raise Unmeasurable(
                "its input is a DTensor. Hand the local q and k to stabilizer.observe_attention"
            )
        if is_func_transformed(tensor):
            raise Unmeasurable("it runs under a torch.func transform. Measure a plain forward pass")


class Offsets(NamedTuple):
    """How kernels are told of N packed sequences."""

    sums: Tensor  # [N + 1]: 0, and the running sum of their lengths
    longest: Any  # of use only as an int
    tokens: int  # on the whole axis
    starts: Tensor | None = None  # [N + 1], where there are gaps between them


def to_packings(queries: Offsets, keys: Offsets) -> tuple[Packing, Packing]:
    """Return where the sequences lie among the queries and the keys: one object twice if known equal."""

    def packing(side: Offsets) -> Packing:
        starts = side.sums if side.starts is None else side.starts
        known = isinstance(side.longest, int) and side.longest > 0
        return Packing(starts[:-1], side.sums.diff(), side.longest if known else side.tokens)

    first = packing(queries)
    same = is_same_view(queries.sums, keys.sums) and is_same_view(queries.starts, keys.starts)
    return first, first if same and queries.tokens == keys.tokens else packing(keys)


def is_same_view(first: Tensor | None, second: Tensor | None) -> bool:
    """Return whether two tensors are equal, as far as that shows without a look at their values."""
    if first is None or second is None or first is second:
        return first is second
    return not first.is_meta and first.is_set_to(second)


def causal_and_window(causal: bool, left: int | None, right: int | None) -> dict[str, Any]:
    """Return the fields ``causal`` and ``window``, given a window whose open sides are negative or None."""
    left, right = (None if side is None or side < 0 else side for side in (left, right))
    causal = causal or right == 0
    return {"causal": causal, "window": (left, None if causal else right)}


def is_in_use(value: Any) -> bool:
    """Return whether an option has a value that could turn something on."""
    return isinstance(value, Tensor) or bool(value)
