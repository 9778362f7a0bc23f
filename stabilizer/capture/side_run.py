"""Running part of a training step once more, uncompiled, without a trace on the real one.

The run has no gradients. Random state, and each module's buffers and attributes, are put back afterwards.
What cannot be put back is refused before it happens: a write to a tensor that was there before, and a
collective, for which other ranks may not be waiting. Python objects other than the modules and their plain
containers are not protected.
"""

import copy
import random
import sys
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from .._torch import DispatchMode, operator_schema, tree_leaves, tree_map
from ..dtensors import is_dtensor
from .fused import Unmeasurable
from .listeners import aside, thread
from .session import uncompiled, unwind

_CONTAINERS = (list, dict, set, deque, defaultdict, Counter)
_DEPTH, _LONG = 3, 1000


class Enough(BaseException):
    """Ends a side run early. The model's own ``except Exception`` must not catch it."""


def is_sharded(module: nn.Module) -> bool:
    """Whether a call of it needs other ranks, which make the same call."""
    homes = {cls.__module__ for kind in {type(part) for part in module.modules()} for cls in kind.__mro__}
    fsdp = any(home.startswith("torch.distributed.fsdp") for home in homes)
    return fsdp or any(map(is_dtensor, module.parameters()))


def random_state() -> Callable[[], None]:
    """Returns what puts the host's generators back to where they are now."""
    numpy: Any = sys.modules.get("numpy")
    states = torch.get_rng_state(), random.getstate(), numpy and numpy.random.get_state()

    def restore() -> None:
        torch.set_rng_state(states[0])
        random.setstate(states[1])
        if numpy:
            numpy.random.set_state(states[2])

    return restore


def is_cache(value: Any) -> bool:
    """Whether it is a key-value cache, as transformers names them."""
    return type(value).__name__.endswith("Cache")


def with_own_caches(arguments: Any) -> Any:
    """A forward pass appends to the key-value cache that it is given, so a second needs one from before."""

    def own(value: Any) -> Any:
        if not is_cache(value):
            return value
        with _SharingTensors():
            return copy.deepcopy(value)

    return tree_map(own, arguments)


class _SharingTensors(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        return args[0] if func is Tensor.__deepcopy__ else func(*args, **(kwargs or {}))


@contextmanager
def side_run(modules: Iterable[nn.Module], devices: set[torch.device], *, sharded: bool) -> Iterator[None]:
    """``modules`` are protected from the start, and any other as it is called.

    A ``sharded`` run is to FSDP just one more forward pass, which needs its collectives and its own notes.
    """
    depth, protected = len(thread.frames), set[int]()
    accelerators = [device for device in devices if device.type not in ("cpu", "meta")]

    def protect(outer: nn.Module, *_: Any) -> None:
        for module in () if id(outer) in protected else outer.modules():
            if id(module) not in protected:
                protected.add(id(module))
                _protect(module, undo, attributes=not sharded)

    with ExitStack() as undo:
        undo.callback(random_state())
        if accelerators:
            undo.enter_context(torch.random.fork_rng(accelerators, device_type=accelerators[0].type))
        undo.callback(setattr, thread, "replaying", thread.replaying)
        thread.replaying = True
        read_only = nullcontext() if sharded else DispatchMode(_ReadOnly(undo))
        with uncompiled, aside(), read_only, register_module_forward_pre_hook(protect):
            try:
                for module in modules:
                    protect(module)
                yield
            except Enough:
                return
            finally:
                unwind(depth)


def _protect(module: nn.Module, undo: ExitStack, *, attributes: bool) -> None:
    """Give the module copies of its buffers to work on, and have ``undo`` put back its containers."""
    state = vars(module)
    for holder in _containers(state, _DEPTH) if attributes else [module._buffers]:
        undo.callback(holder.extend if isinstance(holder, list | deque) else holder.update, holder.copy())
        undo.callback(holder.clear)
    module._buffers.update({name: b.clone() for name, b in module._buffers.items() if b is not None})
    if attributes:
        state.update({name: value.clone() for name, value in state.items() if type(value) is Tensor})
        for parameter in module.parameters(recurse=False):  # a compiled step may begin with zero_grad()
            if parameter.is_leaf:
                undo.callback(setattr, parameter, "grad", parameter.grad)
        if isinstance(module, nn.parallel.DistributedDataParallel):
            module.require_forward_param_sync = False  # or it would broadcast the buffers


def _containers(holder: Any, depth: int) -> Iterator[Any]:
    """It and those inside it. A long one is taken for data, and is not searched."""
    yield holder
    if depth and len(holder) <= _LONG:
        for value in holder.values() if isinstance(holder, dict) else holder:
            if type(value) in _CONTAINERS:
                yield from _containers(value, depth - 1)


class _ReadOnly:
    """Runs operators, but lets them write only to tensors that it has seen made."""

    def __init__(self, undo: ExitStack) -> None:
        self._undo, self._made = undo, set[int]()

    def __call__(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        schema = operator_schema(func)
        if schema is not None and "c10d" in schema.name:
            raise Unmeasurable("it communicates with other ranks")
        if schema is not None and schema.is_mutable and torch.Tag.inplace_view not in func.tags:
            given = dict(zip((a.name for a in schema.arguments), args, strict=False)) | kwargs
            written = [given.get(a.name) for a in schema.arguments if a.alias_info and a.alias_info.is_write]
            if not _storages(written) <= self._made:
                raise Unmeasurable("it changes a tensor in place")
        if (generator := kwargs.get("generator")) is not None:
            self._undo.callback(generator.set_state, generator.get_state())
        result = func(*args, **kwargs)
        fresh = schema is not None and schema.name == "aten::lift_fresh"  # torch.tensor(...)
        old = set() if fresh else _storages((args, kwargs))
        self._made |= _storages(result) - old
        return result


def _storages(values: Any) -> set[int]:
    tensors = (
        leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor) and leaf.layout == torch.strided
    )
    return {tensor.untyped_storage().data_ptr() for tensor in tensors} - {0}
