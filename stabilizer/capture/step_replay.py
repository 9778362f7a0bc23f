"""Compute a step's loss once more, between two steps."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..distributed import call_needs_other_ranks, reshard
from .listeners import Listener, thread
from .replay import replay
from .session import uncompiled


@contextmanager
def replaying_step(model: nn.Module, loss_fn: Callable[..., Any], *, gradients: bool) -> Iterator[None]:
    """Run the block as a `replay`, uncompiled and unmeasured. If the model is sharded, every rank must."""
    sharded = call_needs_other_ranks(model)
    devices = {weight.device for weight in model.parameters()}
    with ExitStack() as undo:
        undo.callback(setattr, thread, "differentiating", thread.differentiating)
        thread.differentiating = gradients
        if sharded:
            undo.callback(reshard, model)
            _save_counters(model, undo)
        nobody = Listener(frozenset(), {})
        with uncompiled, replay([model], devices, sharded=sharded, given=[loss_fn], listener=nobody):
            yield


@torch.no_grad()
def _save_counters(model: nn.Module, undo: ExitStack) -> None:
    """Have ``undo`` put back the modules' numbers and plain tensors, which a sharded replay does not."""
    for state in map(vars, model.modules()):
        own = {name: value for name, value in state.items() if type(value) in (bool, int, float, Tensor)}
        undo.callback(state.update, own)
        state.update({name: value.clone() for name, value in own.items() if type(value) is Tensor})
