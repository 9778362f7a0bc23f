"""``flex_attention``, met as the higher-order operator that it calls.

By then its defaults are filled in, and its block mask is a tuple that ends with the ``mask_mod``. The mods
are written for scalars, so they are vmapped to run on whole tiles.

Inductor's kernel obeys the mask's lists of blocks: it skips a block that is not listed, and does not ask the
``mask_mod`` about a full one. Uncompiled, the operator obeys the ``mask_mod`` alone. So wherever Inductor
would have run, the lists are folded into the ``mask_mod``.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._torch import CompiledCall, divert_flex_operator, flex_operator, indexing_under_vmap, running_compiled
from ...records import HIDDEN, AttentionCall
from ..listeners import Frame, report, thread
from ..mode_stack import current_mode, mode_off
from ..replay import StopReplay
from ..tracing.origins import Origins
from .arguments import require_dense
from .base import Invocation, TorchFunctionBackend
from .sdpa import scale_queries
from .temperature import Factors

_MAX_LOGITS = 2**24  # built at once, which bounds the memory of an uncompiled call


class FlexAttention(TorchFunctionBackend):
    """Diverts the operator to itself, since ``flex_attention`` compiles its call and no mode sees that."""

    parameters = ("query", "key", "value", "score_mod", "block_mask", "scale", "kernel_options")

    def read(self, call: Invocation) -> AttentionCall:
        arguments = call.arguments
        query, key = arguments["query"], arguments["key"]
        require_dense(query, key)
        score_mod, mask_mod = _elementwise(arguments["score_mod"]), _elementwise(arguments["block_mask"][-1])

        has_score_mod = not _is_identity(arguments["score_mod"], query)

        def visible(*index: Tensor) -> Tensor:
            # A score_mod can hide keys too; what it makes of a zero score shows which.
            bias = score_mod(torch.zeros(1, 1, 1, 1, device=query.device), *index)
            return mask_mod(*index) & ~(bias <= HIDDEN)

        return AttentionCall(
            query=query,
            key=key.expand(len(query), -1, -1, -1),
            scale=arguments["scale"],
            score_mod=score_mod if has_score_mod else None,
            mask_mod=visible if has_score_mod else mask_mod,
            self_attention=query.shape[2] == key.shape[2] and call.origins.same_tokens(query, key),
        )

    def with_temperature(self, call: Invocation, factors: Factors) -> Invocation:
        return scale_queries(call, factors)

    def while_uncompiled(self) -> AbstractContextManager[object]:
        return divert_flex_operator(self._run_diverted)

    def matches_compiled_function(self, name: str) -> bool:
        return name == "flex_attention"

    def report_compiled_function(self, compiled: CompiledCall, frame: Frame, origins: Origins) -> None:
        """Call it again as far as the operator, whose arguments say all, so that no attention is computed."""

        def report_and_stop(*args: Any) -> None:
            report(frame, partial(self.read, self.bind(_run_operator, _as_compiled(args), {}, origins)))
            raise StopReplay

        with divert_flex_operator(report_and_stop), suppress(StopReplay):
            compiled.function(*compiled.args, **compiled.kwargs)

    def _run_diverted(self, *args: Any) -> Any:
        mode, args = current_mode(), _as_compiled(args)
        with mode_off():
            if mode is None:
                return _run_operator(*args)
            return self.run(self.bind(_run_operator, args, {}, mode.origins), thread.frames[-1])


def _is_identity(score_mod: Callable[..., Tensor], query: Tensor) -> bool:
    """Return whether it hands its score back, as the default does. No mod can branch on a value."""
    score, place = query.new_empty(()), query.new_zeros((), dtype=torch.int64)
    with indexing_under_vmap():
        return score_mod(score, place, place, place, place) is score


def _as_compiled(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Return the operator's arguments, with a ``mask_mod`` that hides all that Inductor's kernel would."""
    compiled = running_compiled()
    if compiled is None or not compiled.inductor:
        return args
    query, key, value, score_mod, mask, *rest = args
    _, _, counts, blocks, full_counts, full_blocks, *_, height, width, mask_mod = mask
    columns = -(-key.shape[2] // width)
    partly = _listed(counts, blocks, columns)
    fully = torch.zeros_like(partly) if full_counts is None else _listed(full_counts, full_blocks, columns)

    def obeyed(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        row, column = i // height, j // width

        def look_up(table: Tensor) -> Tensor:
            """Leave out an axis along which it is shared, or the mask would be built for each head."""
            index = [place for place, size in zip((b, h), table.shape, strict=False) if size > 1]
            return table.squeeze((0, 1))[*index, row, column]

        return look_up(fully) | (look_up(partly) & mask_mod(b, h, i, j))

    return query, key, value, score_mod, (*mask[:-1], obeyed), *rest


def _listed(counts: Tensor, blocks: Tensor, columns: int) -> Tensor:
    """Mark the first ``counts`` [B, H, rows] of ``blocks`` [B, H, rows, n] in [B, H, rows, columns]."""
    used = torch.arange(blocks.shape[3], device=blocks.device) < counts[..., None]
    table = blocks.new_zeros(*blocks.shape[:3], columns + 1, dtype=torch.bool)  # the last takes the rest
    return table.scatter_(3, blocks.long().where(used, columns).clamp(max=columns), True)[..., :columns]


def _run_operator(*args: Any) -> Any:
    """Call the operator while compilation is turned off.

    Even uncompiled, ``flex_attention`` relies on Dynamo to find the tensors that a ``score_mod`` captures.
    Without it they silently get no gradient, so it is turned on again for the operator alone. Without
    gradients, a few queries go at a time, so that the whole matrix is never built.
    """
    if torch.is_grad_enabled():
        with torch.compiler.set_stance("default"):
            return torch.compile(flex_operator, backend="eager", fullgraph=True)(*args)
    query, key, value, score_mod, mask, *rest = args
    step = max(1, _MAX_LOGITS // max(1, query.shape[:2].numel() * key.shape[2]))

    def rows(start: int) -> Any:
        scores = lambda score, b, h, i, j: score_mod(score, b, h, i + start, j)  # noqa: E731
        seen = (*mask[:-1], lambda b, h, i, j: mask[-1](b, h, i + start, j))
        return flex_operator(query[:, :, start : start + step], key, value, scores, seen, *rest)

    if step >= query.shape[2]:
        return flex_operator(*args)
    output, *sums = (
        torch.cat(parts, 2) for parts in zip(*map(rows, range(0, query.shape[2], step)), strict=True)
    )
    if output.shape == query.shape:  # flex gives its output the queries' strides
        output = torch.empty_like(query).copy_(output)
    return output, *sums


def _elementwise(mod: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Make a mod, which is written for scalars, run on four-axis tensors that broadcast together."""

    def over(axes: int, *tensors: Tensor) -> Tensor:
        if axes == 0:
            with indexing_under_vmap():
                return mod(*tensors)
        varies = tuple(0 if len(tensor) > 1 else None for tensor in tensors)
        inner = [tensor if len(tensor) > 1 else tensor[0] for tensor in tensors]
        if not any(axis == 0 for axis in varies):
            return over(axes - 1, *inner).unsqueeze(0)
        return torch.vmap(lambda *rest: over(axes - 1, *rest), varies)(*inner)

    return lambda *tensors: over(4, *(tensor[(None,) * (4 - tensor.ndim)] for tensor in tensors))
