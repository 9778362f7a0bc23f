"""σReparam as hooks on an optimizer, which leave the model plain. rescaling.py has the arithmetic.

The state is a list of batches under one more key of each parameter group. There it travels with
``state_dict``, is never cast to the weights' dtype, and is no obstacle to a scheduler or a plain optimizer.
The hooks are the last before a step and the first after it, so that all other hooks see Ŵ and its gradient.
"""

import copy
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from .._torch import is_priming_optimizer, move_step_hooks_inward, version
from ..dtensors import local, reshard
from ..optimizers import Arguments, around_closure
from ..patterns import Patterns
from ..ranks import is_alone
from .layer import Wrapped
from .power_iteration import aside
from .rescaling import Batch, batches_of, blank_state
from .selection import Choice, choose

KEY = "sigma_reparam"
_HOOKS = "stabilizer_hooks"
# γ has no place among the parameters, so its rule has to be known. Other packages' AdamW and Muon fit too.
_KNOWN = re.compile(r"SGD|(Paged)?AdamW?(\d+bit|Fp8)?|\w*Muon\w*")
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
# Each weight's version as σReparam last left it. Lightning builds a new optimizer for a second `fit`, and
# ``gamma=`` must not reset what the first has learned.
_TRAINED = WeakIdKeyDictionary()


def unknown_optimizer(optimizers: Sequence[Optimizer]) -> str | None:
    """The name of the first one that σReparam cannot run inside."""
    for optimizer in optimizers:
        known = any(_KNOWN.fullmatch(kind.__name__) for kind in type(optimizer).__mro__)
        if not known or not isinstance(optimizer, Optimizer):
            return type(optimizer).__name__
    return None


def choose_weights(
    model: nn.Module, optimizers: Sequence[Optimizer], include: Patterns, exclude: Patterns
) -> Choice:
    if name := unknown_optimizer(optimizers):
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


def switch_on(
    optimizers: Sequence[Optimizer], choice: Choice, gamma: float | None, *, may_resume: bool = True
) -> None:
    """``may_resume`` is whether an optimizer's state may yet be loaded, which then overrides ``gamma``."""
    shapes = {id(weight): shape for weights in choice.layers.values() for weight, shape in weights}
    new = [(one, list(_new_batches(one, shapes, gamma))) for one in optimizers]  # before anything changes
    for optimizer, found in new:
        for batch in found:
            batch.group.setdefault(KEY, []).append(batch.state)
        attach(optimizer).take_on(found, rescale=gamma is not None, may_resume=may_resume)


def restart(optimizer: Optimizer) -> None:
    """For weights that were just edited. γ takes their σ, and forgets its moments."""
    if is_on(optimizer):
        for batch in batches(optimizer):
            with aside(batch.weights[0].device):
                batch.restart()
        attach(optimizer).take_on(batches(optimizer), rescale=False, may_resume=False)


def stored(optimizer: Optimizer) -> list[Any]:
    """Its state for each parameter group. Not a copy."""
    return [group.get(KEY) for group in optimizer.param_groups]


def resume(optimizer: Optimizer, states: Sequence[Any]) -> None:
    """Go on from what was `stored`, where the optimizer has not loaded a state of its own."""
    for group, state in zip(optimizer.param_groups, states, strict=False):
        if state:
            group.setdefault(KEY, copy.deepcopy(state))
    attach(optimizer).resumed = True


def batches(optimizer: Optimizer) -> list[Batch]:
    return [Batch(group, state) for group in optimizer.param_groups for state in group.get(KEY, ())]


def attach(optimizer: Optimizer) -> "_Hooks":
    """Have the optimizer's steps act on whatever state its groups hold."""
    if _HOOKS not in vars(optimizer):
        vars(optimizer)[_HOOKS] = _Hooks(optimizer)
    hooks: _Hooks = vars(optimizer)[_HOOKS]
    return hooks


def is_on(optimizer: Optimizer) -> bool:
    return _HOOKS in vars(optimizer) and any(group.get(KEY) for group in optimizer.param_groups)


def is_idle(optimizer: Optimizer) -> bool:
    """Whether it has loaded a state that nothing acts on."""
    return _HOOKS not in vars(optimizer) and any(group.get(KEY) for group in optimizer.param_groups)


def drop_idle(optimizer: Optimizer) -> None:
    if is_idle(optimizer):
        for group in optimizer.param_groups:
            group.pop(KEY, None)


def is_reparametrized(model: nn.Module, optimizers: Sequence[Optimizer]) -> bool:
    """In either form."""
    return any(map(is_on, optimizers)) or any(isinstance(module, Wrapped) for module in model.modules())


def _new_batches(optimizer: Optimizer, shapes: dict[int, list[int]], gamma: float | None) -> Iterator[Batch]:
    for group in optimizer.param_groups:
        alike = defaultdict(list)
        for place, weight in enumerate(group["params"]):
            if id(weight) in shapes:  # and only once, if two optimizers hold it
                alike[weight.device, weight.dtype].append((place, shapes.pop(id(weight))))
        for (device, _), found in alike.items():
            for chosen in batches_of([shape for _, shape in found]):
                places, sizes = zip(*(found[i] for i in chosen), strict=True)
                with aside(device):
                    batch = Batch(group, blank_state(places, sizes, group["params"][places[0]]))
                    trained = [_TRAINED.get(weight, -1) == version(weight) for weight in batch.weights]
                    batch.start([not kept for kept in trained], gamma=gamma)
                    batch.start(trained)
                yield batch


class _Rescaled:
    """How to take back the multiplication by ``gamma=``, bit for bit, until the first step.

    Lightning loads the weights, then has the optimizer built, and only then loads its state. So a resumed
    run calls ``sigma_reparam(gamma=1.0)`` on trained weights, and nothing can tell until that state arrives.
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


class _Hooks:
    def __init__(self, optimizer: Optimizer) -> None:
        self._stepping: list[Batch] = []  # whose weights are divided
        self._versions: dict[int, int | None] = {}  # of each weight as it was left, by id
        self._primed: list[Tensor] = []
        self._rescaled: dict[int, _Rescaled] = {}
        self._before_loading: list[Any] = []
        self.resumed = False
        outside_graphs = torch.compiler.disable  # not as a decorator, which would import Dynamo with us
        for method in (self._order_hooks, self._divide, self._undo):
            setattr(self, method.__name__, outside_graphs(method))
        self._handles = (
            optimizer.register_step_pre_hook(outside_graphs(self._before_step)),
            optimizer.register_step_post_hook(outside_graphs(self._after_step)),
        )
        optimizer.register_load_state_dict_pre_hook(self._before_load)
        optimizer.register_load_state_dict_post_hook(self._after_load, prepend=True)
        self._guard_step(optimizer)

    def take_on(self, new: Sequence[Batch], *, rescale: bool, may_resume: bool) -> None:
        for batch in new:
            for weight, scale in zip(batch.weights, batch.scales(), strict=True):
                with aside(weight.device):
                    if rescale and may_resume:
                        self._rescaled[id(weight)] = _Rescaled(local(weight), scale)
                    elif rescale:
                        local(weight).mul_(scale)
                self._versions[id(weight)] = version(weight)

    def vouch_for(self, weights: Sequence[Tensor]) -> None:
        """Their state has followed an edit, so the next step need not look for one."""
        for weight in (weight for weight in weights if id(weight) in self._versions):
            self._versions[id(weight)] = _TRAINED[weight] = version(weight)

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
        if not optimizer.state and is_priming_optimizer():  # which changes no weight, but counts as a write
            weights = (weight for batch in batches(optimizer) for weight in batch.weights)
            self._primed = [weight for weight in weights if self._versions.get(id(weight)) == version(weight)]
            return
        self._rescaled.clear()
        for batch in batches(optimizer):
            with aside(batch.weights[0].device):
                self._follow_edits(batch)
                self._stepping.append(batch)
                batch.divide(getattr(optimizer, "found_inf", None))  # a GradScaler's, for a fused optimizer

    def _follow_edits(self, batch: Batch) -> None:
        """Weights that someone else has set keep their scale: γ starts again from their σ."""
        written = [self._versions.get(id(weight)) != version(weight) for weight in batch.weights]
        if not any(written):
            return
        # DDP has just replaced each rank's own weights by the first's, whose original σ only that one knows.
        broadcast = not is_alone() and not self.resumed and not batch.state["step"].any()
        batch.start(written if broadcast else batch.misfits())

    def _after_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        sgd = any(kind.__name__ == "SGD" for kind in type(optimizer).__mro__)
        for batch in self._stepping:
            with aside(batch.weights[0].device):
                batch.multiply(grad_scale=getattr(optimizer, "grad_scale", None), sgd=sgd)
            for weight in batch.weights:
                self._versions[id(weight)] = _TRAINED[weight] = version(weight)
        self._versions |= {id(weight): version(weight) for weight in self._primed}
        self._stepping, self._primed = [], []

    def _undo(self) -> None:
        while self._stepping:
            batch = self._stepping.pop()
            with aside(batch.weights[0].device):
                batch.undo()

    def _before_load(self, optimizer: Optimizer, state: dict[str, Any]) -> None:
        self._before_loading = stored(optimizer)

    def _after_load(self, optimizer: Optimizer) -> None:
        plain = bool(optimizer.state) and not any(stored(optimizer))  # a state from before the switch
        for group, own in zip(optimizer.param_groups, self._before_loading, strict=True):
            if own and KEY not in group:
                group[KEY] = own
        self._before_loading, self.resumed = [], True
        for batch in batches(optimizer):
            for weight, scale in zip(batch.weights, batch.scales(), strict=True):
                rescaled = self._rescaled.get(id(weight))
                if plain or rescaled is None or not torch.equal(rescaled.scale.cpu(), scale.cpu()):
                    self._versions.pop(id(weight), None)
                    if rescaled is not None:
                        with aside(weight.device):
                            self._rescaled.pop(id(weight)).undo(local(weight))
