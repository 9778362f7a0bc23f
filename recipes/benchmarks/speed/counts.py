"""What a sample and each option's step ask of a GPU, counted without one: launches, waits and memory.

A GPT trains on the meta device, where tensors have shapes and no values, and the library takes the path that
it takes on a GPU. Each figure is the difference from the same step without the library.
"""

from collections.abc import Iterator
from contextlib import nullcontext
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

import stabilizer

from ...model import GPT, Attention
from .counter import OperationCounter, counting
from .plan import Plan
from .timing import Measurement

_DOCUMENTS = 4  # in each packed sequence, on average
_STEPS = 3  # of which the last is counted. The first ones set up state.
_OPTIONS = ("limit_updates", "skip_bad_steps", "σReparam in the optimizer", "σReparam's wrapper")


def measurements(plan: Plan) -> Iterator[Measurement]:
    for layers in plan.count_layers:
        depth = f"{layers} layer{'s' * (layers > 1)}"
        for batch in ("dense", "padded", "packed"):
            case, plain = f"a sample, {depth}, {batch}", count_sample(plan, layers, batch, watched=False)
            yield Measurement(case, "the model's own launches", "", plain.launches)
            for triton in (True, False) if find_spec("triton") else (False,):
                step = count_sample(plan, layers, batch, triton=triton)
                what = "Triton kernel" if triton else "without Triton"
                yield Measurement(case, f"{what}, launches", "", step.launches - plain.launches)
                yield Measurement(case, f"{what}, host waits", "", step.waits - plain.waits, target=1)
                yield Measurement(case, f"{what}, peak memory", "MB", step.peak / 1e6)
        for width in plan.count_widths:
            case, plain = f"any other step, {depth}, width {width:,}", count_step(plan, layers, width, None)
            for option in _OPTIONS:
                step = count_step(plan, layers, width, option)
                yield Measurement(case, f"{option}, launches", "", step.launches - plain.launches)
                yield Measurement(case, f"{option}, host waits", "", step.waits - plain.waits, target=0)


def count_sample(
    plan: Plan, layers: int, batch: str, *, watched: bool = True, triton: bool = True
) -> OperationCounter:
    """Count a forward and a backward pass that are sampled, at the monitor's defaults."""
    model = _model(plan, layers, batch=batch).bfloat16()
    monitor = stabilizer.AttentionMonitor(model) if watched else None
    if monitor:
        monitor.start(0)
    with counting(triton=triton) as counter:
        _take_step(0, model, plan, None, monitor)
    if monitor and (monitor.latest is None or len(monitor.latest.layer_means("entropy")) != layers):
        raise RuntimeError("The monitor did not measure every layer, so its counts would mean nothing.")
    return counter


def count_step(plan: Plan, layers: int, width: int, option: str | None) -> OperationCounter:
    """Count a whole step with a fused AdamW that is not sampled, under one of the ``_OPTIONS``."""
    model, monitor = _model(plan, layers, width=width), None
    with counting() as counter:
        if option == "σReparam's wrapper":
            stabilizer.sigma_reparam(model, gamma=1.0)
        optimizer = _fused_adamw(model)
        if option == "σReparam in the optimizer":
            stabilizer.sigma_reparam(model, optimizer=optimizer, gamma=1.0)
        if option in ("limit_updates", "skip_bad_steps"):
            options: dict[str, Any] = {option: True}
            monitor = stabilizer.AttentionMonitor(model, optimizer=optimizer, **options)
        for step in range(_STEPS):
            counter.launches = counter.waits = 0
            _take_step(step, model, plan, optimizer, monitor)
    return counter


def _take_step(
    step: int,
    model: GPT,
    plan: Plan,
    optimizer: torch.optim.Optimizer | None,
    monitor: "stabilizer.AttentionMonitor | None",
) -> None:
    with monitor.watch(step) if monitor else nullcontext():
        (loss := model(torch.zeros(plan.count_batch, dtype=torch.long, device="meta")).sum()).backward()
    if optimizer:
        optimizer.step()
        optimizer.zero_grad()
    if monitor:
        monitor.update(step, loss=loss)


def _fused_adamw(model: GPT) -> torch.optim.AdamW:
    """Return one that has its state already, since it refuses to set that up on the meta device."""
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for weight in model.parameters():
        moments = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
        optimizer.state[weight] = {"step": weight.new_zeros(()), **moments}
    return optimizer


class _FusedAttention(Attention):
    """The kernels that a GPU runs, where the meta device would write attention out."""

    batch = "dense"

    def forward(self, x: Tensor) -> Tensor:
        (sequences, length, _), (q, k, v) = x.shape, self.project(x)
        if self.batch == "packed":
            q, k, v = (part.transpose(1, 2).flatten(0, 1) for part in (q, k, v))
            # New in each layer, as transformers makes them.
            offsets = x.new_empty(_DOCUMENTS * sequences + 1, dtype=torch.int32)
            packed: Any = varlen_attn(q, k, v, offsets, offsets, length, length, window_size=(-1, 0))
            return self.out(packed.view_as(x))
        if self.batch == "padded":
            mask = x.new_empty(sequences, 1, length, length).expand(-1, q.shape[1], -1, -1)
            mixed = torch.ops.aten._scaled_dot_product_efficient_attention(q, k, v, mask, True)[0]
        else:
            mixed = torch.ops.aten._scaled_dot_product_flash_attention(q, k, v, is_causal=True)[0]
        return self.out(mixed.transpose(1, 2).flatten(2))


def _model(plan: Plan, layers: int, *, width: int | None = None, batch: str = "dense") -> GPT:
    architecture = plan.architecture(layers=layers, width=width)
    with torch.device("meta"):
        model = GPT(architecture, length=plan.count_batch[1])
        for block in model.blocks:
            block.attn = attention = _FusedAttention(architecture, causal=True)
            attention.batch = batch
    return model
