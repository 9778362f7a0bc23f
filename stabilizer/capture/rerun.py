"""One attention call once more, on the side, with gradients that lead back to the weights.

The module that holds the weights is run from its arguments, and only as far as that attention. Its own hooks
are left out, so a sharded block stays gathered and FSDP does not learn of the call.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from .._torch import tree_map
from ..distributed import call_needs_other_ranks
from ..records import AttentionCall
from .fused import Unmeasurable
from .listeners import Listener, aside, listeners, thread
from .names import holders
from .session import enter, mode_off
from .side_run import Enough, is_cache, side_run

_PARALLEL = (nn.DataParallel, nn.parallel.DistributedDataParallel)


@contextmanager
def differentiating() -> Iterator[None]:
    """Gradients of our own in the middle of the user's forward pass, unseen by its checkpointing."""
    thread.differentiating = True
    try:
        with mode_off(), aside(), saved_tensors_hooks(Tensor.detach, lambda tensor: tensor):
            yield
    finally:
        thread.differentiating = False


def rerun(
    host: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], attention: nn.Module, suffix: str
) -> AttentionCall:
    """Use it `differentiating`. ``suffix`` is "" for the first call of ``attention``, and then "/2"."""
    if any(isinstance(m, _PARALLEL) or (m is not host and hasattr(m, "unshard")) for m in host.modules()):
        raise Unmeasurable("its parts are sharded or replicated one by one. Wrap whole blocks instead")
    found: list[AttentionCall | str] = []

    def note(layer: str, call: AttentionCall | str) -> None:
        if layer == f"wanted{suffix}":
            found.append(call)
            raise Enough

    args, kwargs = own_arguments(args, kwargs)
    with running_again(host, args, kwargs, Listener(holders(host), {id(attention): "wanted"}, note, note)):
        host.forward(*args, **kwargs)
    if not found or isinstance(found[0], str):
        raise Unmeasurable(found[0] if found else "it did not attend when it was run a second time")
    return found[0]


def own_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A call's arguments, cut off from the real run's graph and its key-value cache."""

    def detached(value: Any) -> Any:
        if is_cache(value):  # it has these keys already, and must not get them twice
            return None
        return value.detach() if isinstance(value, Tensor) else value

    return tree_map(detached, (args, kwargs))


@contextmanager
def running_again(
    host: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], listener: Listener
) -> Iterator[None]:
    """Around a call of ``host.forward`` on the side, with gradients, which only ``listener`` hears of."""
    real, devices = list(listeners), {weight.device for weight in host.parameters()}
    listeners[:], thread.hands_off = [listener], False
    try:
        with (
            side_run([host], devices, sharded=call_needs_other_ranks(host), given=(args, kwargs)),
            torch.enable_grad(),
        ):
            enter(host, args)
            yield
    finally:
        listeners[:], thread.hands_off = real, True
