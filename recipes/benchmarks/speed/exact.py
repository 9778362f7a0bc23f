"""The time and memory of ``measure`` for one causal attention, without the attention itself."""

import math
import os
from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.profiler import profile

import stabilizer
from stabilizer.stats import triton_launch

from .plan import HEAD_SIZE, Plan
from .timing import Measurement, interleave, ratios, summarise

# Logits this wide put about a fifth of a row's weights between 1e-45 and 1e-38, where fp32 is denormal.
_COLLAPSED = 30.0


def time_measurements(plan: Plan) -> Iterator[Measurement]:
    target = 1.2 if triton_launch.is_available(torch.device(plan.device)) else 1.3
    for length in plan.measure_lengths:
        q, k, v = _inputs(plan, length, plan.dtype)
        peer = length <= plan.whole_matrix_up_to
        yield from _against_fused(plan, f"{length:,} tokens", (q, k, v), None, peer=peer, target=target)

    length = plan.measure_lengths[0]
    if plan.dtype != torch.bfloat16 and plan.device == "cpu":
        inputs = _inputs(plan, length, torch.bfloat16)
        yield from _against_fused(plan, f"{length:,} tokens, bf16", inputs, None, peer=False, target=target)
    q, k, v = _inputs(plan, length, plan.dtype)
    mask = torch.ones(1, 1, length, length, dtype=torch.bool, device=plan.device).tril()
    mask[..., -length // 8 :] = False
    yield from _against_fused(plan, f"{length:,} tokens, padded", (q, k, v), mask, peer=False, target=target)

    arms = {"usual": partial(measured, q, k), "collapsed": partial(measured, q * _COLLAPSED, k)}
    times = interleave(arms, plan, share=0.1)
    slowdown = ratios(times["collapsed"], times["usual"])
    yield summarise(f"{length:,} tokens, collapsed", "measure, beside usual logits", "×", slowdown)


def memory_measurements(plan: Plan) -> Iterator[Measurement]:
    for length in plan.memory_lengths:
        q, k, _ = _inputs(plan, length, plan.dtype)
        peak = peak_bytes(partial(measured, q, k), plan.device)
        yield Measurement(f"{length:,} tokens", "measure", "MB", peak / 1e6, target=256.0)


def peak_bytes(work: Callable[[], object], device: str) -> int:
    """Return the most tensor memory that ``work`` holds at once, temporaries inside operations included."""
    if device == "cuda":
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        work()
        return torch.cuda.max_memory_allocated() - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler prints lines of its own
    with profile(profile_memory=True) as profiler:
        work()
    changes = [event for event in profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(changes, key=lambda event: event.start_ns())))


class _ObservedAttention(nn.Module):
    def forward(self, q: Tensor, k: Tensor, mask: Tensor | None) -> None:
        stabilizer.observe_attention(q, k, layout="bhtd", causal=mask is None, mask=mask)


def measured(q: Tensor, k: Tensor, mask: Tensor | None = None) -> Tensor:
    """Return each head's entropy from ``measure``, which computes max logit and q-similarity too."""
    model = _ObservedAttention()
    with stabilizer.measure(model) as layers:
        model(q, k, mask)
    entropy = layers[""].entropy
    if entropy is None:
        raise RuntimeError("measure failed (see its warning), so its time would mean nothing.")
    return entropy


def whole_matrix(q: Tensor, k: Tensor) -> Tensor:
    """Return each head's entropy the usual way, from the whole attention matrix."""
    future = torch.full((q.shape[2], k.shape[2]), -math.inf, device=q.device).triu_(1)
    logits = (q.float() * HEAD_SIZE**-0.5 @ k.float().mT).add_(future)
    return torch.special.entr(logits.softmax(-1)).sum(-1).mean((0, 2))


def _inputs(plan: Plan, length: int, dtype: torch.dtype) -> tuple[Tensor, ...]:
    """q, k and v [1, heads, length, size], laid out as one projection leaves them."""
    torch.manual_seed(0)
    projected = torch.randn(1, length, 3, plan.heads, HEAD_SIZE, device=plan.device, dtype=dtype)
    return projected.permute(2, 0, 3, 1, 4).unbind()


def _against_fused(
    plan: Plan, case: str, inputs: tuple[Tensor, ...], mask: Tensor | None, *, peer: bool, target: float
) -> Iterator[Measurement]:
    q, k, v = inputs
    arms = {
        "fused": partial(F.scaled_dot_product_attention, q, k, v, mask, is_causal=mask is None),
        "measure": partial(measured, q, k, mask),
    }
    if triton_launch.is_available(q.device):
        arms["measure, without Triton"] = patch.dict(os.environ, STABILIZER_TRITON="0")(arms["measure"])
    if peer:
        arms["whole matrix"] = partial(whole_matrix, q, k)
    times = interleave(arms, plan, share=0.15)
    fused = times.pop("fused")
    yield summarise(case, "fused attention forward", "ms", [1000 * seconds for seconds in fused])
    for arm, seconds in times.items():
        yield summarise(case, arm, "×", ratios(seconds, fused), target=target if arm == "measure" else None)
