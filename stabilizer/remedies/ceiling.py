"""A ceiling on the learning rate, under any scheduler.

The rates are lowered only while an optimizer steps, by hooks around ``step``. So no scheduler sees the
ceiling or undoes it, and no checkpoint stores a lowered rate. Until there is a ceiling there is no hook.
"""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..optimizers import around_closure, innermost


def scheduled_lr(optimizers: Sequence[Optimizer]) -> Tensor | float | None:
    """The first optimizer's highest rate, without waiting for the device."""
    return _highest(optimizers[0].param_groups if optimizers else [])


def _highest(groups: Sequence[dict[str, Any]]) -> Tensor | float | None:
    rates = [group["lr"] for group in groups if group.get("lr") is not None]
    tensors = [rate for rate in rates if isinstance(rate, Tensor)]
    return torch.stack(tensors).max() if tensors else max(rates, default=None)


def require_rates(optimizers: Sequence[Optimizer], option: str) -> None:
    if not optimizers:
        raise ValueError(f"{option} lowers the learning rate, so it needs the optimizer. Pass optimizer=.")
    if any(group.get("lr") is None for optimizer in optimizers for group in optimizer.param_groups):
        raise ValueError(f"{option} lowers the learning rate, and this optimizer has none. Give it an lr.")


class Ceiling:
    """Holds the first optimizer's highest rate at a limit or below. Other rates keep their ratio to it."""

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self._lr, self._share = math.inf, 1.0
        self._optimizers = optimizers
        self._groups: list[dict[str, Any]] = []  # DeepSpeed shows the optimizer one at a time as it steps
        self._hooks, self._lowered = ExitStack(), ExitStack()

    def set(self, lr: float, share: float = 1.0) -> None:
        """The limit is ``lr``, or that ``share`` of the scheduled rate if it is lower."""
        if lr == math.inf:
            self._lowered.close()
            self._hooks.close()
        elif self._lr == math.inf:
            for optimizer in map(innermost, self._optimizers):
                self._hooks.enter_context(optimizer.register_step_pre_hook(self._before_step))
                self._hooks.enter_context(optimizer.register_step_post_hook(lambda *_: self._lowered.close()))
        self._lr, self._share = lr, share
        self._groups = [group for optimizer in self._optimizers[:1] for group in optimizer.param_groups]

    def applied(self, scheduled: float) -> float:
        return min(self._lr, self._share * scheduled)

    def _before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A closure may set the rate."""
        self._lower(optimizer)
        return around_closure(args, kwargs, before=self._lowered.close, after=lambda: self._lower(optimizer))

    def _lower(self, optimizer: Optimizer) -> None:
        self._lowered.close()  # a subclass's step may call its parent's, and with it this hook again
        scheduled = float(_highest(self._groups) or 0)
        if (lr := self.applied(scheduled)) < scheduled:
            for group in optimizer.param_groups:
                self._lowered.callback(group.update, lr=group["lr"])
                group["lr"] = group["lr"] * (lr / scheduled)
