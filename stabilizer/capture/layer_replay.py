"""Replay one layer with gradients that lead back to its weights. It is all that QK-clip needs of capture.

The module that holds the weights is run from its arguments. Its own hooks are left out, so a sharded block
stays gathered and FSDP does not learn of the call.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from .._torch import tree_leaves, tree_map
from ..distributed import call_needs_other_ranks
from ..records import AttentionCall
from .errors import Unmeasurable
from .listeners import Listener, thread, untracked
from .mode_stack import mode_off
from .names import attention_holders
from .replay import ReachableState, StopReplay, is_kv_cache, replay
from .session import enter_module, uncompiled

_PARALLEL = (nn.DataParallel, nn.parallel.DistributedDataParallel)
_TARGET = "target"  # the name of the attention module in the replay


class ForwardResult(NamedTuple):
    """What a module's forward left behind."""

    output: Any
    stored: list[Tensor]  # new tensors that the module's attributes or its arguments now lead to


@dataclass(frozen=True)
class LayerReplay:
    """A finished call of ``host``, in which ``attention`` attended. Get one from `replaying_layer`."""

    host: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    attention: nn.Module
    suffix: str  # "" for the first call of ``attention``, then "/2" and so on

    @property
    def kv_caches(self) -> list[Any]:
        """The key-value caches among the arguments. A replay goes without them."""
        return list(filter(is_kv_cache, tree_leaves((self.args, self.kwargs))))

    def run_to_attention(self) -> AttentionCall:
        """Run the host as far as the attention, and return that call, or raise `Unmeasurable`."""
        host = self.host
        if any(isinstance(m, _PARALLEL) or (m is not host and hasattr(m, "unshard")) for m in host.modules()):
            raise Unmeasurable("its parts are sharded or replicated one by one. Wrap whole blocks instead")
        found: list[AttentionCall | str] = []

        def keep(layer: str, call: AttentionCall | str) -> None:
            if layer == _TARGET + self.suffix:
                found.append(call)
                self.stop()

        args, kwargs = self._detached_arguments()
        listener = Listener(attention_holders(host), {id(self.attention): _TARGET}, keep, keep)
        with self._replaying(args, kwargs, listener):
            host.forward(*args, **kwargs)
        if not found or isinstance(found[0], str):
            raise Unmeasurable(found[0] if found else "it did not attend when it was run a second time")
        return found[0]

    def run_with_zero_logits(
        self, observe_other: Callable[[AttentionCall], None], around_forward: AbstractContextManager[object]
    ) -> ForwardResult | None:
        """Run the whole host, with zeros for the attention's queries and keys. Return None after a `stop`.

        ``observe_other`` gets each other attention call that the host makes.
        """
        host, target = self.host, _TARGET + self.suffix
        args, kwargs = self._detached_arguments()
        before = ReachableState(*host.modules(), args, kwargs).values

        def observe(layer: str, call: AttentionCall) -> None:
            if layer != target:
                observe_other(call)

        names = {id(module): str(id(module)) for module in host.modules()} | {id(self.attention): _TARGET}
        listener = Listener(attention_holders(host), names, observe, zeroed_layer=target)
        with self._replaying(args, kwargs, listener):
            with around_forward:
                output = host.forward(*args, **kwargs)
            with mode_off():
                tensors = ReachableState(*host.modules(), args, kwargs).instances(Tensor)
                return ForwardResult(output, [tensor for tensor in tensors if id(tensor) not in before])
        return None

    @staticmethod
    def stop() -> NoReturn:
        """End the running replay, from anywhere inside it."""
        raise StopReplay

    def _detached_arguments(self) -> Any:
        """Return the args and kwargs, cut off from the real run's graph and its key-value cache."""

        def detached(value: Any) -> Any:
            if is_kv_cache(value):  # it has these keys already, and must not get them twice
                return None
            return value.detach() if isinstance(value, Tensor) else value

        return tree_map(detached, (self.args, self.kwargs))

    @contextmanager
    def _replaying(self, args: tuple[Any, ...], kwargs: dict[str, Any], listener: Listener) -> Iterator[None]:
        host = self.host
        devices, sharded = {weight.device for weight in host.parameters()}, call_needs_other_ranks(host)
        thread.suspended = False
        try:
            with (
                uncompiled,
                replay([host], devices, sharded=sharded, given=(args, kwargs), listener=listener),
                torch.enable_grad(),
            ):
                enter_module(host, args)
                yield
        finally:
            thread.suspended = True


@contextmanager
def replaying_layer(
    host: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], attention: nn.Module, suffix: str
) -> Iterator[LayerReplay]:
    """Allow replays of ``host``, and gradients of them, in the middle of the user's forward pass.

    Neither the listeners nor the user's activation checkpointing see what runs inside the block.
    """
    thread.differentiating = True
    try:
        with mode_off(), untracked(), saved_tensors_hooks(Tensor.detach, lambda tensor: tensor):
            yield LayerReplay(host, args, kwargs, attention, suffix)
    finally:
        thread.differentiating = False
