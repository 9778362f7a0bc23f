"""Running part of a training step once more, uncompiled, without a trace on the real one.

The run has no gradients, and `protected` puts back the Python and random state afterwards. What cannot be put
back is refused before it happens: a write to a tensor that was there before, and a collective, for which
other ranks may not be waiting.
"""

import copy
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .._torch import DispatchMode, operator_schema, tree_leaves, tree_map
from .fused import Unmeasurable
from .listeners import aside, thread
from .protection import protected
from .session import uncompiled, unwind


class Enough(BaseException):
    """Ends a side run early. The model's own ``except Exception`` must not catch it."""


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
def side_run(
    modules: Iterable[nn.Module],
    devices: set[torch.device],
    *,
    sharded: bool,
    given: Sequence[Any],
) -> Iterator[None]:
    """The arguments are as for `protected`.

    A ``sharded`` run is to FSDP just one more forward pass, which needs its collectives and its own notes.
    """
    depth = len(thread.frames)
    with ExitStack() as undo, uncompiled, aside():
        read_only = nullcontext() if sharded else DispatchMode(_ReadOnly(undo))
        with read_only, protected(modules, devices, sharded=sharded, given=given):
            try:
                yield
            except Enough:
                return
            finally:
                unwind(depth)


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
