"""σReparam inside an optimizer, which leaves the model plain: switching it on, restarting and resuming it.

group_state.py has where its state is kept, and stepping.py the hooks that act on that state.
"""

import copy
import re
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from ..distributed import reshard
from ..optimizers import repeat_on_copies
from ..patterns import Patterns
from .group_state import GROUP_KEY, batches, new_batches
from .layer import Wrapped
from .power_iteration import untracked
from .selection import Scope, Selection, choose
from .stepping import StepHooks

_HOOKS = "stabilizer_hooks"
# γ has no place among the parameters, so its rule has to be known. Other packages' AdamW and Muon fit too.
_KNOWN = re.compile(r"SGD|(Paged)?AdamW?(\d+bit|Fp8)?|\w*Muon\w*")


def unsupported_optimizer(optimizers: Sequence[Optimizer]) -> str | None:
    """The name of the first one that σReparam cannot run inside."""
    for optimizer in optimizers:
        known = any(_KNOWN.fullmatch(kind.__name__) for kind in type(optimizer).__mro__)
        if not known or not isinstance(optimizer, Optimizer):
            return type(optimizer).__name__
    return None


def select_for_optimizers(
    model: nn.Module, optimizers: Sequence[Optimizer], include: Patterns = None, exclude: Patterns = None
) -> Selection:
    if name := unsupported_optimizer(optimizers):
        raise ValueError(
            f"sigma_reparam changed nothing, because it cannot train γ inside {name}. Use Adam, AdamW, SGD "
            "or Muon, or leave optimizer= out to wrap the layers before you build the optimizer."
        )
    reshard(model)
    held = {id(p) for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]}
    taken = {
        id(weight) for optimizer in optimizers for batch in batches(optimizer) for weight in batch.weights
    }

    def unfit(weight: Tensor) -> str | None:
        if id(weight) in taken:
            return "already in the optimizer's σReparam"
        return (
            "frozen" if not weight.requires_grad else None if id(weight) in held else "not in the optimizer"
        )

    return choose(model, include, exclude, unfit=unfit)


def enable_in_optimizers(
    optimizers: Sequence[Optimizer], choice: Selection, gamma: float | None, *, may_resume: bool = True
) -> None:
    """Put the chosen weights under σReparam. With ``gamma``, their norms are reset to it, trained or not.

    ``may_resume`` is whether an optimizer's state may yet be loaded, which then takes that reset back.
    """
    shapes = {id(weight): shape for weights in choice.layers.values() for weight, shape in weights}
    new = [(one, list(new_batches(one, shapes, gamma))) for one in optimizers]  # before anything changes
    for optimizer, found in new:
        for batch in found:
            batch.group.setdefault(GROUP_KEY, []).append(batch.state)
        attach(optimizer).take_on(found, rescale=gamma is not None, may_resume=may_resume)
        _cover_later_weights(optimizer, choice.scope)


def restart_in_optimizer(optimizer: Optimizer) -> None:
    """For weights that were just edited. γ takes their σ, and forgets its moments."""
    if is_enabled_in(optimizer):
        for batch in batches(optimizer):
            with untracked(batch.weights[0].device):
                batch.restart()
        attach(optimizer).take_on(batches(optimizer))


def resume_in_optimizer(
    optimizer: Optimizer, states: Sequence[Any], *, model: nn.Module | None = None
) -> None:
    """Go on from what was `stored`, where the optimizer has not loaded a state of its own.

    With the ``model``, its weights that only start to train later come under σReparam too.
    """
    for group, state in zip(optimizer.param_groups, states, strict=False):
        if state:
            group.setdefault(GROUP_KEY, copy.deepcopy(state))
    hooks = attach(optimizer)
    hooks.resumed = True
    if model is not None and not hooks.scopes:  # or it would override a call's include and exclude
        _cover_later_weights(optimizer, Scope(model))


def attach(optimizer: Optimizer) -> StepHooks:
    """Have the optimizer's steps, and those of its copies, act on whatever state its groups hold."""
    if _HOOKS not in vars(optimizer):
        vars(optimizer)[_HOOKS] = StepHooks(optimizer)
        repeat_on_copies(optimizer, _attach_to_copy, vars(optimizer)[_HOOKS].scopes)
    hooks: StepHooks = vars(optimizer)[_HOOKS]
    return hooks


def _attach_to_copy(optimizer: Optimizer, scopes: Sequence[Scope]) -> None:
    """Pickled optimizers name this function: it cannot move."""
    resume_in_optimizer(optimizer, [])
    attach(optimizer).scopes.extend(scopes)


def _cover_later_weights(optimizer: Optimizer, scope: Scope) -> None:
    """Those that already train without σReparam were left out on purpose, or are another optimizer's."""
    taken = {id(weight) for batch in batches(optimizer) for weight in batch.weights}
    held = (p for group in optimizer.param_groups for p in group["params"])
    attach(optimizer).scopes.append(
        scope.without([p for p in held if p.requires_grad and id(p) not in taken])
    )


def is_enabled_in(optimizer: Optimizer) -> bool:
    return _HOOKS in vars(optimizer) and any(group.get(GROUP_KEY) for group in optimizer.param_groups)


def has_unused_state(optimizer: Optimizer) -> bool:
    """Whether it has loaded a state that nothing acts on."""
    return _HOOKS not in vars(optimizer) and any(group.get(GROUP_KEY) for group in optimizer.param_groups)


def drop_unused_state(optimizer: Optimizer) -> None:
    if has_unused_state(optimizer):
        for group in optimizer.param_groups:
            group.pop(GROUP_KEY, None)


def is_reparametrized(model: nn.Module, optimizers: Sequence[Optimizer]) -> bool:
    """In either form."""
    return any(map(is_enabled_in, optimizers)) or any(
        isinstance(module, Wrapped) for module in model.modules()
    )
