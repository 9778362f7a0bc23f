"""``limit_updates`` for a run: what it refuses, its hooks on the optimizers, and the state that it saves."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .._torch import is_nested_step, keep_step_hooks_innermost
from ..distributed import all_reduce_max, flat_stack, local_shard, raise_on_all_ranks
from ..optimizers import (
    VECTOR_FACTOR,
    Arguments,
    around_closure,
    has_stepped,
    held_ids,
    hides_master_weights,
    innermost,
    steps_in_backward,
    unwrapped,
)
from ..reparam import untracked
from .bound import Bound, learning_rates
from .stacks import can_step
from .step import Shared, StepLimit
from .weights import BoundedMatrices, is_pretrained

_ATTRIBUTE = "stabilizer_update_limit"
_OTHERWISE = 'leave limit_updates out, and use max_lr or on_collapse="rescue"'


class UpdateLimiter:
    """Bounds the steps of a run's optimizers, between `attach` and `detach`. Every rank makes every call.

    ``setting`` is True for the tuned bound, or a bound.
    """

    def __init__(self, setting: bool | float, model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        with raise_on_all_ranks():
            if reason := _unsupported_reason(model, optimizers):
                raise ValueError(f"limit_updates {reason}.")
        most, least = all_reduce_max([len(optimizers), -len(optimizers)])
        if most != -least:
            raise ValueError("limit_updates needs as many optimizers on each rank. Use one on each.")
        given = None if setting is True else float(setting)  # a NumPy number would end up in checkpoints
        self.setting, self._model, self._is_new = given or True, model, True
        self._shared = Shared(BoundedMatrices(model), torch.tensor(1.0, device="cpu"))
        self._limits = [StepLimit(innermost(one), Bound(given), self._shared) for one in optimizers]
        self._hooks = [_Hooks(limit, self) for limit in self._limits]
        self.stays_on = False  # after its monitor's end, as a remedy has left the learning rate too high

    @staticmethod
    def left_on(optimizers: Sequence[Optimizer]) -> "UpdateLimiter | None":
        """Return the one that `stays_on` exactly these optimizers."""
        inner = list(map(innermost, optimizers))
        hooks: _Hooks | None = vars(inner[0]).get(_ATTRIBUTE) if inner else None
        if hooks is None or not hooks.owner.stays_on:
            return None
        return hooks.owner if [limit.optimizer for limit in hooks.owner._limits] == inner else None

    @property
    def is_fine_tuning(self) -> bool:
        return self._limits[0].bound.is_fine_tuning

    @property
    def is_superseded(self) -> bool:
        """Whether a later monitor's limit is on the optimizers, in place of this one."""
        return any(hooks.is_superseded for hooks in self._hooks)

    def start(self, *, is_fine_tuning: bool | None = None) -> None:
        """Find out, unless a loaded state has told, whether the run is new, resumed or a fine-tune."""
        if not self._is_new:
            return
        is_resumed = bool(all_reduce_max([has_stepped([limit.optimizer for limit in self._limits])])[0])
        if is_fine_tuning is None:
            is_fine_tuning = self.setting is True and not is_resumed and is_pretrained(self._model)
        for limit in self._limits:
            limit.bound.is_fine_tuning = is_fine_tuning
            if is_resumed:
                limit.bound.set_age(None)
        self._is_new = False

    def require_memory(self) -> None:
        """Raise now, and not in a step, if the copy of the weights does not fit beside their gradients."""
        groups = (group for limit in self._limits for group in limit.optimizer.param_groups)
        weights = [weight for group in groups for weight in group["params"] if can_step(weight)]
        needed = weights + [weight for weight in weights if weight.grad is None]
        held = [torch.empty_like(local_shard(weight)) for weight in needed]
        del held

    def join_run(self, *, is_fine_tuning: bool, earlier_lrs: tuple[float, float]) -> None:
        """Start in mid-run. ``earlier_lrs`` are the last and the highest, as shares of the present one."""
        self._is_new = False
        for limit in self._limits:
            limit.bound.is_fine_tuning = is_fine_tuning
            rates = learning_rates(limit.optimizer.param_groups, limit.device)
            limit.bound.schedule.join(*(share * rates for share in earlier_lrs))

    def set_age(self, steps: int | None) -> None:
        """Give the bound that weights have after so many steps, or with None after many."""
        for limit in self._limits:
            limit.bound.set_age(steps)
            limit.directions = {}

    def tighten(self) -> bool:
        """Scale the other weights' steps as much as the matrices'. Returns whether that is new."""
        was_tight, self._shared.is_tight = self._shared.is_tight, True
        return not was_tight

    def attach(self) -> None:
        """Put the hooks on, or back inside any that were added since. Call it before each step."""
        for hooks in self._hooks:
            hooks.attach()

    def detach(self) -> None:
        for hooks in self._hooks:
            hooks.detach()

    def take_sums(self) -> Tensor | None:
        """Return the sum and the count [2] of the latest step's factors, or None if there was no step."""
        sums = [torch.stack([t.factors, t.matrices]) for limit in self._limits if (t := limit.totals)]
        for limit in self._limits:
            limit.totals = None
        return torch.stack([one.to(sums[0].device) for one in sums]).sum(0) if sums else None

    def state_dict(self, *, tensors: bool) -> dict[str, Any]:
        """Without ``tensors`` it fits in JSON, and a resumed fine-tune skips one adjustment of its bound."""
        state: dict[str, Any] = {"setting": self.setting, "stays_on": self.stays_on}
        if not self._is_new:
            state["follower_factor"] = float(self._shared.follower_factor)
            state["is_tight"] = self._shared.is_tight
            state["rounding_seeds"] = [limit.rounding_seed for limit in self._limits]
            state["bounds"] = [limit.bound.state_dict() for limit in self._limits]
        if tensors and self.is_fine_tuning:
            state["directions"] = [
                {name: [vector.cpu() for vector in pair] for name, pair in limit.directions.items()}
                for limit in self._limits
            ]
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take what `state_dict` gave, unless that was for another number of optimizers."""
        self.stays_on = state.get("stays_on", False)
        if len(state.get("bounds", ())) != len(self._limits):
            return
        self._is_new, self._shared.follower_factor = False, torch.tensor(state["follower_factor"])
        self._shared.is_tight = state.get("is_tight", False)
        for i, limit in enumerate(self._limits):
            limit.bound.load_state_dict(state["bounds"][i])
            limit.rounding_seed = state["rounding_seeds"][i]
            saved = state["directions"][i] if "directions" in state else {}
            limit.directions = {name: (left, right) for name, (left, right) in saved.items()}


class _Hooks:
    """Runs a `StepLimit` inside all other hooks, so that they see the limited step, and it only the step."""

    def __init__(self, limit: StepLimit, owner: UpdateLimiter) -> None:
        self._limit, self.owner, self._attached = limit, owner, ExitStack()
        self._handles: tuple[Any, Any] | None = None
        self._was_attached = False
        for method in (self._before_step, self._after_step, self._copy_weights):
            setattr(self, method.__name__, torch.compiler.disable(method))

    @property
    def is_superseded(self) -> bool:
        return self._was_attached and vars(self._limit.optimizer).get(_ATTRIBUTE, self) is not self

    def attach(self) -> None:
        optimizer = self._limit.optimizer
        if self.is_superseded:
            return
        if self._handles is None:
            if earlier := vars(optimizer).get(_ATTRIBUTE):  # of a second callback, or of a forgotten monitor
                earlier.detach()
            self._was_attached = True
            self._handles = (
                self._attached.enter_context(optimizer.register_step_pre_hook(self._before_step)),
                self._attached.enter_context(optimizer.register_step_post_hook(self._after_step)),
            )
            vars(optimizer)[_ATTRIBUTE] = self
            self._attached.callback(vars(optimizer).pop, _ATTRIBUTE)
            self._attached.callback(vars(optimizer).pop, VECTOR_FACTOR, None)
        keep_step_hooks_innermost(optimizer, *self._handles)

    def detach(self) -> None:
        self._attached.close()
        self._handles = None
        self._limit.discard()

    def _before_step(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Arguments | None:
        """Copy the weights now, or after any closure, so that the copy and the activations never meet."""
        if is_nested_step(optimizer):
            return None
        self._limit.discard()  # those of a step that has failed
        with_closure = around_closure(args, kwargs, before=lambda: None, after=self._copy_weights)
        if with_closure is None:
            self._copy_weights()
        return with_closure

    def _copy_weights(self) -> None:
        with untracked(self._limit.device):
            self._limit.before()

    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        if not is_nested_step(optimizer):
            with untracked(self._limit.device):
                vars(optimizer)[VECTOR_FACTOR] = self._limit.after()


def _unsupported_reason(model: nn.Module, optimizers: Sequence[Optimizer]) -> str | None:
    if not optimizers:
        return "changes the optimizer's steps, so it needs the optimizer. Pass optimizer="
    if stack := flat_stack(model, optimizers):
        return f"needs whole matrices, which {stack.value} flattens. Use fully_shard. Or {_OTHERWISE}"
    for optimizer in (inner for outer in optimizers for inner in unwrapped(outer)):
        name = type(optimizer).__name__
        if steps_in_backward(optimizer):
            return f"cannot reach {name}, which changes the weights in the backward pass. Use another"
        if hides_master_weights(optimizer):
            return f"cannot reach the master weights that {name} keeps outside its state, so {_OTHERWISE}"
    for optimizer in map(innermost, optimizers):
        if not hasattr(optimizer, "register_step_pre_hook"):
            return (
                f"needs a torch.optim.Optimizer, and {type(optimizer).__name__} is none. Pass the one inside"
            )
    if held_ids(map(innermost, optimizers)).isdisjoint(map(id, model.parameters())):
        return "needs an optimizer that holds the model's own weights. Pass the model that this one trains"
    return None
