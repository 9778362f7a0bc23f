"""Measuring a compiled module while its training step stays compiled.

Operations can be seen only when they run uncompiled, which rounds differently and draws other dropout
masks. So the module first runs once on the side, uncompiled, and that run is then undone.
"""

import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from .._torch import divert_calls, inside_compiled_function, is_compiled, tree_leaves, tree_map_only
from .listeners import aside, listeners, observers, thread
from .session import detached, replay

_PLAIN = (Tensor, bool, int, float, str, type(None))


@contextmanager
def keep_compiled(model: nn.Module) -> Iterator[None]:
    """Inside ``intercept``, have the compiled modules of ``model`` measured on the side."""
    with ExitStack() as stack:
        for module in _outermost_compiled(model):
            stack.enter_context(divert_calls(module, _call))
        yield


def running_uncompiled() -> bool:
    """Whether the caller is part of a training step that would have been compiled, were it not watched."""
    return not thread.replaying and inside_compiled_function()


def _outermost_compiled(module: nn.Module) -> Iterator[nn.Module]:
    if is_compiled(module):
        # The distributed wrappers keep count of forward passes, in places that cannot be put back.
        homes = {cls.__module__ for part in module.modules() for cls in type(part).__mro__}
        if not any(home.startswith(("torch.distributed.fsdp", "torch.nn.parallel")) for home in homes):
            yield module
    else:
        for child in module.children():
            yield from _outermost_compiled(child)


def _call(
    module: nn.Module,
    compiled: Callable[..., Any],
    uncompiled: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    leaves = tree_leaves((args, kwargs))
    # Any other argument, such as a cache, could be changed by the extra run.
    if thread.replaying or len(listeners) != 1 or not all(isinstance(leaf, _PLAIN) for leaf in leaves):
        return uncompiled(*args, **kwargs)
    if observers():
        devices = {leaf.device for leaf in [*leaves, *module.parameters()] if isinstance(leaf, Tensor)}
        with aside(), _undone(module, [device for device in devices if device.type != "cpu"]):
            replay(module, *tree_map_only(Tensor, Tensor.clone, (args, kwargs)))
    with detached():
        return compiled(*args, **kwargs)


@contextmanager
def _undone(module: nn.Module, devices: list[torch.device]) -> Iterator[None]:
    """Put back the random state, the buffers, and the modules' attributes with their lists and dicts."""
    holders: list[Any] = [vars(part) for part in module.modules()]
    holders += [value for state in holders for value in state.values() if type(value) in (list, dict)]
    contents, python_random = [holder.copy() for holder in holders], random.getstate()
    try:
        for part in module.modules():
            part._buffers.update({name: b.clone() for name, b in part._buffers.items() if b is not None})
        with torch.random.fork_rng(devices, device_type=devices[0].type if devices else "cuda"):
            yield
    finally:
        random.setstate(python_random)
        for holder, content in zip(holders, contents, strict=True):
            holder.clear()
            holder.update(content) if isinstance(holder, dict) else holder.extend(content)
