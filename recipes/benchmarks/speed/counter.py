"""Let the meta device stand in for a GPU, and count what is asked of it."""

import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from stabilizer._torch import DispatchMode, tree_leaves
from stabilizer.capture import listeners
from stabilizer.reparam import devices, power_iteration, refusals
from stabilizer.stats import triton_launch

from ...console import quiet_libraries

_ANY_VALUE = 0.25  # of what the host reads: a positive statistic, and as a flag not set
_NO_KERNEL = ("empty", "new_empty", "empty_like", "empty_strided", "_unsafe_view")


class OperationCounter:
    """Operations on the meta device. Memory is counted for what the statistics make, while it is alive."""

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
        if inputs and name in ("_local_scalar_dense", "equal"):
            self.waits += 1
            return 1
        if inputs and name == "_to_copy" and str(kwargs.get("device")) == "cpu":
            self.waits += not kwargs.get("non_blocking")
            return torch.full(args[0].shape, _ANY_VALUE, dtype=kwargs.get("dtype", args[0].dtype))
        result = func(*args, **kwargs)
        outputs = _storages(result)
        if name == "_to_copy" and outputs and not inputs and not kwargs.get("non_blocking"):
            self.waits += 1  # a plain copy to the device waits too
        writes = bool(outputs) or (bool(inputs) and name.endswith("_"))
        self.launches += writes and not func.is_view and name not in _NO_KERNEL
        if self._counts_memory:
            for storage in outputs - inputs:
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def launch_triton_kernel(self, arguments: dict[str, Any]) -> None:
        self.launches += 1

    def _add(self, size: int) -> None:
        self._bytes += size
        self.peak = max(self.peak, self._bytes)


@contextmanager
def counting(*, triton: bool = True) -> Iterator[OperationCounter]:
    """Count a block's operations, also those that the library hides from dispatch modes."""
    counter = OperationCounter()
    stand_ins: list[Any] = [
        patch.object(Tensor, "is_meta", False),  # or the library would leave these weights alone
        patch.object(refusals, "_is_finite", lambda _: True),
        patch.object(
            power_iteration, "_lanczos", lambda _, start, *__, **___: start
        ),  # slow, and set-up only
        patch.object(torch, "is_autocast_enabled", lambda *_: False),
        patch.object(torch, "autocast", lambda *_, **__: nullcontext()),
        patch.object(devices, "without_dispatch_modes", nullcontext),
        patch.object(listeners, "without_dispatch_modes", counter.counting_memory),
        patch.object(triton_launch, "is_available", lambda _: triton),
        patch.object(triton_launch, "launch", counter.launch_triton_kernel),
    ]
    with quiet_libraries(show_warnings=True), ExitStack() as stack:
        for stand_in in stand_ins:
            stack.enter_context(stand_in)
        with DispatchMode(counter):
            yield counter


def _storages(tree: Any) -> set[torch.UntypedStorage]:
    tensors = (leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor))
    return {tensor.untyped_storage() for tensor in tensors if tensor.device.type == "meta"}
