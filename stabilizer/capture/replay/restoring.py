"""Put back what a second run of some modules changes, and keep the user's hooks out of it."""

import random
import sys
import threading
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..._torch import before_module_calls, registered
from ..errors import ChangesLargeData, Unmeasurable
from ..listeners import thread
from .reachable import ITEM_BUDGET, MAX_ITEMS, ReachableState
from .user_hooks import HookFilter

_CONTAINERS = (list, dict, set, deque, defaultdict, Counter)
_MAX_DEPTH = 3  # of containers within a module's attributes


def save_random_state() -> Callable[[], None]:
    """Return a function that puts the host's random number generators back to where they are now."""
    numpy: Any = sys.modules.get("numpy")
    states = torch.get_rng_state(), random.getstate(), numpy and numpy.random.get_state()

    def restore() -> None:
        torch.set_rng_state(states[0])
        random.setstate(states[1])
        if numpy:
            numpy.random.set_state(states[2])

    return restore


@contextmanager
def restoring_state(
    modules: Iterable[nn.Module],
    devices: Iterable[torch.device],
    *,
    sharded: bool,
    given: Sequence[Any] = (),
    hooked_modules: Collection[int] | None = None,
) -> Iterator[None]:
    """Put back the Python state, the buffers and the random state when the block ends.

    ``modules`` are saved at the start, and any other as it is called. The arguments are as for `replay`.
    """
    done, own_thread = set[int](), threading.get_ident()
    accelerators = [device for device in devices if device.type not in ("cpu", "meta")]

    def save(outer: nn.Module) -> None:
        if id(outer) in done or threading.get_ident() != own_thread:
            return
        new = [module for module in outer.modules() if id(module) not in done]
        done.update(map(id, new))
        reach.add(*new, *given)
        reach.protect_left_out_data(may_refuse=not sharded)
        undo.callback(reach.save())
        for variable in reach.iterator_variables():
            undo.callback(variable.set, variable.get())
            variable.set(_refusing_iterator())
        for module in new:
            _save_module(module, undo, search, attributes=not sharded)
        hooks.add(new)
        if thread.differentiating:
            hooks.drop_backward_hooks(new)

    with ExitStack() as undo:
        reach, search = ReachableState(), _ContainerSearch()
        undo.callback(reach.drop_appended_items)
        hooks = HookFilter(undo, reach, hooked_modules=hooked_modules, may_refuse=not sharded)
        undo.callback(save_random_state())
        if accelerators:
            undo.enter_context(torch.random.fork_rng(accelerators, device_type=accelerators[0].type))
        undo.callback(setattr, thread, "replaying", thread.replaying)
        thread.replaying = True
        undo.enter_context(before_module_calls(save))
        for module in modules:
            save(module)
        yield
        if not sharded and reach.left_out_data_changed_length():
            raise ChangesLargeData


class _ContainerSearch:
    """Finds the containers in modules' attributes, named by the code or not, within one budget for all."""

    def __init__(self) -> None:
        self._budget = ITEM_BUDGET

    def in_module(self, module: nn.Module) -> Iterator[Any]:
        """Yield a module's own tables, whatever their size, and the short containers in its attributes."""
        tables = {id(table): table for table in (vars(module), *registered(module)) if type(table) is dict}
        yield from tables.values()
        for value in vars(module).values():
            if id(value) not in tables:
                yield from self._in_value(value, _MAX_DEPTH)

    def _in_value(self, value: Any, depth: int) -> Iterator[Any]:
        if depth and type(value) in _CONTAINERS and len(value) <= min(MAX_ITEMS, self._budget):
            self._budget -= len(value)
            yield value
            for item in value.values() if isinstance(value, dict) else value:
                yield from self._in_value(item, depth - 1)


def _refusing_iterator() -> Iterator[Any]:
    """Stand in for an iterator, whose items the real run would lose."""
    yield from ()
    raise Unmeasurable("it takes items from an iterator")


def _save_module(module: nn.Module, undo: ExitStack, search: _ContainerSearch, *, attributes: bool) -> None:
    """Give the module copies of its buffers to work on, and have ``undo`` put back its containers."""
    state = vars(module)
    for holder in search.in_module(module) if attributes else [module._buffers]:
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
            module.require_backward_grad_sync = False  # or it would expect a backward pass of its own
