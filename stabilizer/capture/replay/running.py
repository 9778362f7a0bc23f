"""Run part of a step once more, without a trace on the real run.

A replay has no gradients unless it asks for them, and the Python and random state are put back afterwards.
What cannot be put back is refused before it happens: a write to a tensor that was there before, and a
collective, for which other ranks may not be waiting.
"""

import copy
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..._torch import DispatchMode, operator_schema, tree_leaves, tree_map
from ..errors import Unmeasurable
from ..listeners import Listener, listeners, thread, untracked, unwind
from .restoring import restoring_state


class StopReplay(BaseException):
    """Ends a replay early. The model's own ``except Exception`` must not catch it."""


def is_kv_cache(value: Any) -> bool:
    """Return whether it is a key-value cache, as transformers names them."""
    return type(value).__name__.endswith("Cache")


def copy_kv_caches(arguments: Any) -> Any:
    """Return the arguments with copies of their key-value caches, which share the tensors.

    A forward pass appends to the cache that it is given, so a replay needs one from before.
    """

    def own(value: Any) -> Any:
        if not is_kv_cache(value):
            return value
        with _SharingTensors():
            return copy.deepcopy(value)

    return tree_map(own, arguments)


class _SharingTensors(TorchFunctionMode):
    """Makes ``copy.deepcopy`` keep tensors as they are."""

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        return args[0] if func is Tensor.__deepcopy__ else func(*args, **(kwargs or {}))


@contextmanager
def replay(
    modules: Iterable[nn.Module],
    devices: set[torch.device],
    *,
    sharded: bool,
    given: Sequence[Any] = (),
    listener: Listener | None = None,
    hooked_modules: Collection[int] | None = None,
    read_only: bool = True,
) -> Iterator[None]:
    """Run the block as a replay. Raise `StopReplay` inside it to end it early.

    Args:
        modules: Those that will run. Any other has its state saved as it is called.
        devices: Those whose random number generators are put back.
        sharded: Whether the modules need other ranks. To FSDP the replay is then one more forward pass,
            which needs its collectives and keeps its own notes.
        given: The modules' arguments, and any function that calls them, whose state is put back too.
        listener: The only one to hear of the attention. By default, those of the real run do.
        hooked_modules: The ids of the only modules whose hooks may run, if the real run skipped some.
        read_only: Whether to refuse collectives, and writes to tensors from before the replay.
    """
    depth = len(thread.frames)
    with ExitStack() as undo, untracked():
        if listener is not None:
            undo.callback(listeners.__setitem__, slice(None), list(listeners))
            listeners[:] = [listener]
        guard = DispatchMode(_ReadOnly(undo)) if read_only and not sharded else nullcontext()
        with (
            guard,
            restoring_state(modules, devices, sharded=sharded, given=given, hooked_modules=hooked_modules),
        ):
            try:
                yield
            except StopReplay:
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
