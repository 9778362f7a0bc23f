"""What one sampled step asks of a GPU, counted without one: launches, waits and memory.

A GPT runs forward on the meta device, where tensors have shapes and no values, and the library takes the path
that it takes on a GPU. A dispatch mode counts the operations with and without the monitor.
"""

import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

import stabilizer
from stabilizer._torch import DispatchMode, tree_leaves
from stabilizer.capture import listeners
from stabilizer.records import AttentionCall
from stabilizer.stats import totals
from stabilizer.stats.masks import Rows

from ...console import quiet_libraries
from ...model import GPT, Attention
from .plan import Plan
from .timing import Measurement

_DOCUMENTS = 4  # in each packed sequence, on average
_NO_KERNEL = ("empty", "new_empty", "empty_like", "empty_strided", "_unsafe_view")


def measurements(plan: Plan) -> Iterator[Measurement]:
    for layers in plan.count_layers:
        for packed in (False, True):
            case = f"{layers} layer{'s' * (layers > 1)}, {'packed' if packed else 'dense'}"
            model = _model(plan, layers, packed=packed)
            plain = count(model, plan, watched=False)
            yield Measurement(case, "the model's forward, launches", "", plain.launches)
            for triton in (False, True) if find_spec("triton") else (False,):
                step, what = count(model, plan, triton=triton), "Triton kernel" if triton else "default"
                yield Measurement(case, f"{what}, launches", "", step.launches - plain.launches)
                yield Measurement(case, f"{what}, host waits", "", step.waits - plain.waits, target=1)
                yield Measurement(case, f"{what}, peak memory", "MB", step.peak / 1e6)


class OperationCounter:
    """Operations on the meta device. Memory is counted for what the monitor makes, while it is alive."""

    def __init__(self) -> None:
        self.launches = self.waits = self.peak = self._bytes = 0
        self._counts_memory = False

    @contextmanager
    def counting_memory(self) -> Iterator[None]:
        before, self._counts_memory = self._counts_memory, True
        try:
            yield
        finally:
            self._counts_memory = before

    def __call__(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name, inputs = func.__name__.partition(".")[0], _storages((args, kwargs))
        if inputs and name == "_local_scalar_dense":
            self.waits += 1
            return 1
        if inputs and name == "_to_copy" and str(kwargs.get("device")) == "cpu":
            self.waits += 1
            return torch.ones(args[0].shape, dtype=kwargs.get("dtype", args[0].dtype))
        result = func(*args, **kwargs)
        outputs = _storages(result)
        if name == "_to_copy" and outputs and not inputs and not kwargs.get("non_blocking"):
            self.waits += 1  # a plain copy to the device waits too
        self.launches += bool(outputs) and not func.is_view and name not in _NO_KERNEL
        if self._counts_memory:
            for storage in outputs - inputs:
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def triton_kernel(self, call: AttentionCall, rows: Rows) -> tuple[Tensor, ...]:
        """All that the Triton path does, short of the launch."""
        from stabilizer.stats import triton_kernel

        assert triton_kernel.supports(call)
        self.launches += 1
        return tuple(triton_kernel.arguments(call, rows)[1]["out"])

    def _add(self, size: int) -> None:
        self._bytes += size
        self.peak = max(self.peak, self._bytes)


def _storages(tree: Any) -> set[torch.UntypedStorage]:
    return {x.untyped_storage() for x in tree_leaves(tree) if isinstance(x, Tensor) and x.is_meta}


def count(model: GPT, plan: Plan, *, watched: bool = True, triton: bool = False) -> OperationCounter:
    """Count one step at the monitor's defaults, without the backward pass, in which it does nothing."""
    counter, monitor = OperationCounter(), stabilizer.AttentionMonitor(model)
    tokens = torch.zeros(plan.count_batch, dtype=torch.long, device="meta")
    with quiet_libraries(show_warnings=True), ExitStack() as stack:
        # The library hides its own operations from dispatch modes.
        stack.enter_context(patch.object(listeners, "without_dispatch_modes", counter.counting_memory))
        if triton:
            stack.enter_context(patch.object(totals, "row_statistics", counter.triton_kernel))
        stack.enter_context(DispatchMode(counter))
        if not watched:
            model(tokens).sum()
            return counter
        with monitor.watch(0):
            loss = model(tokens).sum()
        with counter.counting_memory():
            monitor.update(0, loss=loss)
    if monitor.latest is None or len(monitor.latest.layer_means("entropy")) != len(model.blocks):
        raise RuntimeError("The monitor did not measure every layer, so its counts would mean nothing.")
    return counter


class _Flash(Attention):
    """The kernel that a GPU runs, where the meta device would write attention out."""

    packed = False

    def forward(self, x: Tensor) -> Tensor:
        (sequences, length, _), projected = x.shape, self.project(x)
        if not self.packed:
            mixed = torch.ops.aten._scaled_dot_product_flash_attention(*projected, is_causal=True)[0]
            return self.out(mixed.transpose(1, 2).flatten(2))
        q, k, v = (part.transpose(1, 2).flatten(0, 1) for part in projected)
        # New in each layer, as transformers makes them.
        offsets = x.new_empty(_DOCUMENTS * sequences + 1, dtype=torch.int32)
        packed: Any = varlen_attn(q, k, v, offsets, offsets, length, length, window_size=(-1, 0))
        return self.out(packed.view_as(x))


def _model(plan: Plan, layers: int, *, packed: bool) -> GPT:
    arch = plan.architecture(layers=layers)
    with torch.device("meta"):
        model = GPT(arch, length=plan.count_batch[1])
        for block in model.blocks:
            block.attn = attention = _Flash(arch, causal=True)
            attention.packed = packed
    return model.bfloat16()
