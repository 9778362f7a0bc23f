"""Which calls the Triton kernel takes, and its launch. A call then costs three launches, packed or not.

Triton compiles a kernel on first use, for which it needs a C compiler. Where that fails, the tiled code does
the work from then on.
"""

import logging
import math
import os
from functools import cache
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..records import AttentionCall
from .masks import key_window, real_queries
from .packing import sequence_count

_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_MAX_HEAD_SIZE = 256
_OLDEST_GPU = (8, 0)  # Ampere
_LONG_SEQUENCE = 4  # times a pack's mean length. The programs of a longer one take several tiles each.
_failures: list[str] = []


class Sampling(NamedTuple):
    """Of a sequence's real queries, one in ``stride`` is measured, within these bounds. By default all."""

    stride: int = 1
    least: int = 1
    most: int = 2**30
    phase: int = 0


def is_available(device: torch.device) -> bool:
    """Return whether the kernel can run on this device, and the user has not switched it off."""
    if device.type != "cuda":
        return False
    setting = os.environ.get("STABILIZER_TRITON", "")
    if setting not in ("", "0", "1"):
        raise ValueError(f"STABILIZER_TRITON is {setting!r}. Set it to 0 to do without Triton, or unset it")
    return setting != "0" and not _failures and _has_triton(device)


@cache
def _has_triton(device: torch.device) -> bool:
    is_nvidia = torch.version.cuda is not None
    return is_nvidia and torch.cuda.get_device_capability(device) >= _OLDEST_GPU and bool(find_spec("triton"))


def supports(call: AttentionCall) -> bool:
    """Return whether the kernel covers this call. It takes no ready-made scores and no flex mods."""
    if call.query is None or call.key is None or call.scores is not None:
        return False
    alike = call.query.dtype == call.key.dtype and call.query.dtype in _DTYPES
    plain = call.score_mod is None and call.mask_mod is None
    return plain and alike and call.query.shape[3] <= _MAX_HEAD_SIZE


def partial_totals(call: AttentionCall, sampling: Sampling) -> Tensor | None:
    """Return the totals [parts, 6, heads] of a call's parts, or None if the kernel cannot be built."""
    given = arguments(call, sampling)
    try:
        launch(given)
    except Exception as error:
        _failures.append(reason := " ".join(f"{type(error).__name__}: {error}".split())[:300])
        logging.getLogger("stabilizer").warning(
            "The Triton kernel cannot run here (%s), so slower code measures attention. The numbers are the "
            "same. STABILIZER_TRITON=0 chooses that code from the start.",
            reason,
        )
        return None
    out: Tensor = given["out"]
    return out.flatten(0, 1)


def launch(given: dict[str, Any]) -> None:
    from .triton_kernel import kernel  # imports Triton

    with torch.cuda.device_of(given["query"]):
        kernel[(given["out"].shape[:2].numel() * given["heads"],)](**given)


def arguments(call: AttentionCall, sampling: Sampling) -> dict[str, Any]:
    """Return the kernel's arguments."""
    query, key, sequences = call.query, call.key, sequence_count(call)
    assert query is not None and key is not None
    (_, heads, queries, keys), size = call.shape, query.shape[3]
    starts: list[Tensor | None] = [None, None]
    lengths, longest = [*(call.lengths or starts)], queries
    if call.packing is not None:
        starts, lengths = [one.starts for one in call.packing], [one.lengths for one in call.packing]
        longest = min(call.packing[0].longest, _LONG_SEQUENCE * queries // sequences)
    mask = real = ranks = None
    if call.mask is not None:
        mask, real = call.mask.expand(call.shape), real_queries(call)
        assert real is not None
        ranks = (real.any(1) if real.stride(1) else real[:, 0]).cumsum(1).contiguous()
    padded = max(16, 1 << (size - 1).bit_length())  # the least that tl.dot takes
    tile = 64 if padded * query.element_size() <= 256 else 32  # to fit in shared memory
    measured = min(max(longest // sampling.stride, sampling.least), sampling.most, longest)
    programs = max(1, math.ceil(measured / tile)) + 1
    slopes = None if call.slopes is None else call.slopes.expand(sequences, heads)
    # Further than all tokens makes no difference, and could overflow.
    before, after = (side and min(side, queries + keys) for side in key_window(call))
    by_sequence = dict(
        zip(("query_starts", "key_starts", "query_lengths", "key_lengths"), starts + lengths, strict=True)
    )
    return {
        "query": query,
        "key": key,
        "mask": mask,
        "real": real,
        "ranks": ranks,
        **{name: None if one is None else one.contiguous() for name, one in by_sequence.items()},
        "slopes": slopes,
        "sinks": None if call.sinks is None else call.sinks.contiguous(),
        "out": query.new_empty(sequences, programs, 6, heads, dtype=torch.float32),
        "query_strides": _strides(query),
        "key_strides": _strides(key),
        "mask_strides": _strides(mask),
        "real_strides": _strides(real),
        "rank_strides": _strides(ranks),
        "slope_strides": _strides(slopes),
        "heads": heads,
        "group": heads // key.shape[1],
        "programs": programs,
        "queries": queries,
        "keys": keys,
        "before": before,
        "after": after,
        **sampling._asdict(),
        "halvings": queries.bit_length(),
        "cap": None if call.cap is None else float(call.cap),
        "scale": float(call.scale),
        "FROM_END": call.from_end,
        "ADDITIVE": mask is not None and mask.dtype != torch.bool,
        "SIZE": size,
        "PADDED": padded,
        "TILE": tile,
    }


def _strides(tensor: Tensor | None) -> tuple[int, ...]:
    """Return them with 0 for an axis of length 1, such as the one that all sequences of a pack lie in."""
    if tensor is None:
        return (0,)
    return tuple(stride * (length > 1) for stride, length in zip(tensor.stride(), tensor.shape, strict=True))
