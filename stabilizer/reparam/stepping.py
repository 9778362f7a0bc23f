"""The hooks that run σReparam around an optimizer's step. rescaling.py has the arithmetic.

They are the last before a step and the first after it, so that all other hooks see Ŵ and its gradient.
"""

from collections.abc import Iterable, Sequence
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from .._torch import is_priming_optimizer, move_step_hooks_inward, version
from ..distributed import is_distributed, local_shard
from ..optimizers import Arguments, around_closure
from .group_state import GROUP_KEY, batches, group_states, new_batches, with_tensors_only
from .power_iteration import untracked
from .rescaling import Batch
from .selection import Scope
from .writes import WriteTracker

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
_STEPPED = WeakIdKeyDictionary()  # each weight's version after its last step


def has_trained(weights: Iterable[Tensor]) -> bool:
    """Whether one of them is as a step of σReparam left it, as in Lightning's second ``fit``."""
    return any(_STEPPED.get(weight, -1) == version(weight) for weight in weights)


class _Rescaled:
    """How to take back the multiplication by ``gamma=``, bit for bit, until the first step.

    Lightning loads the weights, then has the optimizer built, and only then loads its state. If the weights
    show no sign of their training, only that state tells that the run is a resumed one.
    """

    def __init__(self, weight: Tensor, scale: Tensor) -> None:
        self.scale, before = scale.clone(), _bits(weight).clone()
        weight.mul_(scale)
        self._rounding = (before - _bits((weight / scale).to(weight.dtype))).to("cpu", torch.int8)
        self._checksum = _bits(weight).sum().item()

    def undo(self, weight: Tensor) -> None:
        if weight.dtype.itemsize in _INTEGERS and _bits(weight).sum().item() == self._checksum:
            _bits(weight.div_(self.scale.to(weight.device))).add_(self._rounding.to(weight.device))


def _bits(weight: Tensor) -> Tensor:
    return weight.detach().view(_INTEGERS[weight.dtype.itemsize])


def _key(batch: Batch) -> tuple[int, ...]:
    return tuple(map(id, batch.weights))


class StepHooks:
    """Makes one optimizer's steps act on the σReparam state that its groups hold."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.scopes: list[Scope] = []  # where to look for weights that start to train later
        self.resumed = False
        self._seen: set[int] = set()  # the parameters that trained when the scopes were last searched
        self._stepping: list[Batch] = []  # whose weights are divided
        self._primed: list[Batch] = []
        self._trackers: dict[tuple[int, ...], WriteTracker] = {}
        self._rescaled: dict[int, _Rescaled] = {}
        self._before_loading: list[Any] = []
        outside_graphs = torch.compiler.disable  # not as a decorator, which would import Dynamo with us
        for method in (self._order_hooks, self._divide, self._undo):
            setattr(self, method.__name__, outside_graphs(method))
        self._handles = (
            optimizer.register_step_pre_hook(outside_graphs(self._before_step)),
            optimizer.register_step_post_hook(outside_graphs(self._after_step)),
        )
        optimizer.register_state_dict_post_hook(with_tensors_only)
        optimizer.register_load_state_dict_pre_hook(self._before_load)
        optimizer.register_load_state_dict_post_hook(self._after_load, prepend=True)
        self._guard_step(optimizer)

    def take_on(self, new: Sequence[Batch], *, rescale: bool = False, may_resume: bool = False) -> None:
        """Follow batches that were just started. With ``rescale``, their weights are yet to become Ŵ."""
        for batch in new:
            with untracked(batch.weights[0].device):
                for weight, scale in zip(batch.weights, batch.scales(), strict=True):
                    if rescale and may_resume:
                        self._rescaled[id(weight)] = _Rescaled(local_shard(weight), scale)
                    elif rescale:
                        local_shard(weight).mul_(scale)
                self._trackers[_key(batch)] = WriteTracker(batch)

    def vouch_for(self, batch: Batch, edited: Sequence[bool]) -> None:
        """The state has followed an edit of these weights, so the next step need not. Call it `untracked`."""
        if tracker := self._trackers.get(_key(batch)):
            tracker.record_only(batch, edited)

    def _guard_step(self, optimizer: Any) -> None:
        """No hook runs after an exception, so ``step`` itself is wrapped, as torch's schedulers wrap it."""
        inner = optimizer.step

        def step(optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
            self._order_hooks(optimizer)
            try:
                return inner(*args, **kwargs)
            finally:
                self._undo()

        vars(step).update(getattr(inner, "__dict__", {}))  # a scheduler looks for its mark
        vars(step).pop("__wrapped__", None)
        optimizer.step = MethodType(step, optimizer)

    def _order_hooks(self, optimizer: Optimizer) -> None:
        move_step_hooks_inward(optimizer, *self._handles)

    def _before_step(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Arguments | None:
        later = around_closure(args, kwargs, before=self._undo, after=lambda: self._divide(optimizer))
        if later is None:
            self._divide(optimizer)
        return later

    def _divide(self, optimizer: Optimizer) -> None:
        if self._stepping:  # a subclass's step has called its parent's, and with it the hooks again
            return
        self._adopt_new_weights(optimizer)
        if not optimizer.state and is_priming_optimizer():  # which changes no weight, but counts as a write
            self._primed = [batch for batch in batches(optimizer) if not any(self._counted_writes(batch))]
            return
        self._rescaled.clear()
        for batch in batches(optimizer):
            with untracked(batch.weights[0].device):
                plain = self._follow_writes(batch)
                self._stepping.append(batch)
                skipped = getattr(optimizer, "found_inf", None)  # a GradScaler's, for a fused optimizer
                batch.divide(skipped, plain)

    def _adopt_new_weights(self, optimizer: Optimizer) -> None:
        """Weights in a group that was added, or that were unfrozen, come under σReparam as they are."""
        groups = optimizer.param_groups
        training = {id(p) for group in groups for p in group["params"] if p.requires_grad}
        if training <= self._seen:
            return
        for i, group in enumerate(groups):  # One that copied another's settings has copied its state too.
            if GROUP_KEY in group and any(
                group[GROUP_KEY] is earlier.get(GROUP_KEY) for earlier in groups[:i]
            ):
                del group[GROUP_KEY]
        free = training - {id(weight) for batch in batches(optimizer) for weight in batch.weights}
        weights = (pair for scope in self.scopes for pair in scope.weights())
        shapes = {id(weight): shape for weight, shape in weights if id(weight) in free}
        new = list(new_batches(optimizer, shapes, None))
        for batch in new:
            batch.group.setdefault(GROUP_KEY, []).append(batch.state)
        self.take_on(new)
        self._seen = training

    def _counted_writes(self, batch: Batch) -> list[bool]:
        tracker = self._trackers.get(_key(batch))
        return tracker.counted_writes(batch) if tracker else [True] * len(batch.weights)

    def _follow_writes(self, batch: Batch) -> Tensor:
        """Weights that someone else has set keep their scale. Returns which matrices take a plain step."""
        written = self._counted_writes(batch)
        # DDP has just replaced each rank's own weights by the first's, whose original σ only that one knows.
        broadcast = any(written) and is_distributed() and not self.resumed and not batch.state["step"].any()
        tracker = self._trackers.get(_key(batch))
        if broadcast or tracker is None or not tracker.is_comparable(batch):
            batch.start(written if broadcast else batch.misfits())
            self.take_on([batch])
        return self._trackers[_key(batch)].follow(batch)

    def _after_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        sgd = any(kind.__name__ == "SGD" for kind in type(optimizer).__mro__)
        for batch in self._stepping:
            with untracked(batch.weights[0].device):
                batch.multiply(grad_scale=getattr(optimizer, "grad_scale", None), sgd=sgd)
                self._trackers[_key(batch)].after_step(batch)
            for weight in batch.weights:
                _STEPPED[weight] = version(weight)
        for batch in self._primed:
            self._trackers[_key(batch)].versions = list(map(version, batch.weights))
        self._stepping, self._primed = [], []

    def _undo(self) -> None:
        while self._stepping:
            batch = self._stepping.pop()
            with untracked(batch.weights[0].device):
                batch.undo()
                self._trackers[_key(batch)].record(batch)

    def _before_load(self, optimizer: Optimizer, state: dict[str, Any]) -> None:
        self._before_loading = group_states(optimizer)

    def _after_load(self, optimizer: Optimizer) -> None:
        plain = bool(optimizer.state) and not any(group_states(optimizer))  # a state from before the switch
        for group, own in zip(optimizer.param_groups, self._before_loading, strict=True):
            if own and GROUP_KEY not in group:
                group[GROUP_KEY] = own
        self._before_loading, self._seen, self.resumed = [], set(), True
        trackers, self._trackers = self._trackers, {}
        for batch in batches(optimizer):
            tracker = trackers.get(_key(batch))
            if tracker and not plain and tracker.describes(batch):  # Accelerate loads an optimizer's own.
                self._trackers[_key(batch)] = tracker
        current = {weight for key in self._trackers for weight in key}
        for weight in (p for group in optimizer.param_groups for p in group["params"]):
            if id(weight) in self._rescaled and id(weight) not in current:
                with untracked(weight.device):
                    self._rescaled.pop(id(weight)).undo(local_shard(weight))
