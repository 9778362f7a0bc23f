"""Keep the user's module hooks out of a replay.

A hook that only looks, such as one that counts tokens or gathers activations, is not called. One that takes
part in the computation has to be, or the numbers would be those of another model. What it keeps is put back.
"""

import threading
from collections.abc import Callable, Collection, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import nn

from ..._torch import backward_hook_tables, forward_hooks
from .hook_source import Write, defining_module, observer_writes
from .reachable import ReachableState

# Their hooks gather, move and compute weights. They run as always, and keep their own state in order.
_FRAMEWORKS = (
    "torch.distributed.", "torch.nn.", "torch.ao.", "deepspeed.", "accelerate.", "megatron.", "fairscale.",
    "stabilizer.capture.", "stabilizer.compress.",
)  # fmt: skip


class HookFilter:
    """Filters the global hooks, and those of the modules given to `add`, until ``undo`` is closed.

    Args:
        model_code: What the model's own code can reach. A hook that leaves something there takes part.
        hooked_modules: The ids of the only modules whose hooks may run, if the real run skipped some.
        may_refuse: Whether to raise `Unmeasurable` at a hook that may change data too large to save.
    """

    def __init__(
        self,
        undo: ExitStack,
        model_code: ReachableState,
        *,
        hooked_modules: Collection[int] | None = None,
        may_refuse: bool = False,
    ) -> None:
        self._may_refuse = may_refuse
        self._undo, self._model_code, self._hooked_modules = undo, model_code, hooked_modules
        self._thread = threading.get_ident()
        self._observers: dict[int, tuple[Callable[..., Any], list[Write]]] = {}  # by the hook's id
        self.add([None])

    def drop_backward_hooks(self, modules: Iterable[nn.Module]) -> None:
        """Remove the backward hooks for now. None of them is meant to see or change a replay's gradients."""
        for table in (table for module in (None, *modules) for table in backward_hook_tables(module)):
            self._undo.callback(table.update, table.copy())
            table.clear()

    def add(self, modules: Iterable[nn.Module | None]) -> None:
        """Filter these modules' hooks, or with None the global ones. ``model_code`` must reach them."""
        for module in modules:
            for table, key, arguments in forward_hooks(module):
                if defining_module(hook := table[key]).startswith(_FRAMEWORKS):
                    continue
                self._undo.callback(_put_back, table, key, hook)
                table[key] = partial(self._call, key, hook)
                if (writes := observer_writes(hook, module, arguments)) is None:
                    self._let_run(hook)
                else:
                    self._observers[key] = hook, writes
        # Where the model, or a hook that runs, reads what another hook has stored, that one takes part too.
        while needed := [key for key, (_, writes) in self._observers.items() if self._is_read(writes)]:
            for key in needed:
                self._let_run(self._observers.pop(key)[0])

    def _is_read(self, writes: list[Write]) -> bool:
        return any(self._model_code.uses(holder, name) for holder, name in writes)

    def _let_run(self, hook: Callable[..., Any]) -> None:
        """Let a hook run in the replay, and have what it stores put back afterwards."""
        self._model_code.add(hook)
        owner = getattr(hook, "__self__", hook)  # its attributes count even if its class is installed
        own = ReachableState(hook, None if isinstance(owner, nn.Module) else getattr(owner, "__dict__", None))
        own.protect_left_out_data(may_refuse=self._may_refuse)
        self._undo.callback(own.save())
        own.copy_small_tensors()

    def _call(self, key: int, hook: Callable[..., Any], module: nn.Module, *args: Any) -> Any:
        skipped = key in self._observers or (
            self._hooked_modules is not None and id(module) not in self._hooked_modules
        )
        return None if skipped and threading.get_ident() == self._thread else hook(module, *args)


def _put_back(table: dict[int, Any], key: int, hook: Callable[..., Any]) -> None:
    if key in table:  # or it has removed itself
        table[key] = hook
