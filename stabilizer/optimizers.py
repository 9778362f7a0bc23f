"""The optimizers that users hand over, and the closures that their steps run."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .distributed import local_shard

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

VECTOR_FACTOR = "stabilizer_vector_factor"
"""An optimizer's attribute under ``limit_updates``: the factor on the latest step of its gains and biases."""

_INNER_OPTIMIZER = ("optimizer", "base_optimizer", "_base_optimizer")  # where wrappers keep the real one
_MOMENTS = {"exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer"}  # never a copy of the weights
_COPY_COSINE = 0.5  # A copy points as its weight does. Sums of gradients are nearly orthogonal to it.
_COPY_NORM = 0.25  # And it is at least this share of the weight's size.


def listed(optimizer: Any) -> list[Optimizer]:
    given = (
        [] if optimizer is None else list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer]
    )
    for one in given:
        if not hasattr(one, "param_groups"):
            raise TypeError(
                f"optimizer must be a torch optimizer or a list of them, got {type(one).__name__}."
            )
    return given


def unwrapped(optimizer: Any) -> list[Any]:
    """An optimizer and those inside it."""
    for name in _INNER_OPTIMIZER:
        if hasattr(inner := getattr(optimizer, name, None), "param_groups"):
            return [optimizer, *unwrapped(inner)]
    return [optimizer]


def innermost(optimizer: Any) -> Optimizer:
    """The one to put hooks on: the wrappers of Fabric and Accelerate run none of their own."""
    inner: Optimizer = unwrapped(optimizer)[-1]
    return inner


def held_weights(optimizer: Any) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def device_of(optimizer: Optimizer) -> torch.device:
    firsts = (group["params"][0] for group in optimizer.param_groups if group["params"])
    return next((local_shard(weight).device for weight in firsts), torch.device("cpu"))


def held_ids(optimizers: Iterable[Any]) -> set[int]:
    return {id(weight) for optimizer in optimizers for weight in held_weights(optimizer)}


def has_stepped(optimizers: Iterable[Optimizer]) -> bool:
    """Return whether any has counted a step, and has moments that are not zero.

    Neither is enough: torch.distributed.checkpoint takes a mock step, and Adagrad may start above zero.
    """
    states = (state for optimizer in optimizers for state in optimizer.state.values())
    counted = (state for state in states if isinstance(state, dict) and state.get("step", 1))
    values = (value for state in counted for value in state.values())
    return any(isinstance(value, Tensor) and value.ndim and local_shard(value).any() for value in values)


def steps_in_backward(optimizer: Any) -> bool:
    """Return whether it changes the weights during the backward pass, as LOMO and layer-wise GaLore do."""
    return hasattr(optimizer, "fused_backward") or hasattr(optimizer, "optimizer_dict")


def hides_master_weights(optimizer: Any) -> bool:
    """Return whether it keeps master weights outside its state, as Apex's Adam does."""
    return bool(getattr(optimizer, "master_weights", False)) and hasattr(optimizer, "param_groups_master")


def around_closure(
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    *,
    before: Callable[[], object],
    after: Callable[[], object],
) -> Arguments | None:
    """For a step's pre-hook to return. None if the step has no closure.

    A closure runs inside ``step``, after the pre-hooks. In Lightning it holds all of ``training_step``.
    """
    closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
    if not callable(closure):
        return None

    def surrounded(*given: Any, **named: Any) -> Any:
        before()
        loss = closure(*given, **named)
        after()
        return loss

    if "closure" in kwargs:
        return args, kwargs | {"closure": surrounded}
    return (args[0], surrounded, *args[2:]), kwargs


def weight_copies(optimizer: Any) -> dict[int, list[Tensor]]:
    """Find the tensors in an optimizer's state that hold a weight's values again, by the weight's id.

    Schedule-free optimizers, Lookahead and master weights have them, and would undo an edit that left them
    out. Each package names them differently, so they are told by their values, which waits for the device.
    """
    entries: dict[str, dict[int, tuple[Tensor, Tensor]]] = defaultdict(dict)
    for one in unwrapped(optimizer):
        for weight, state in getattr(one, "state", {}).items():
            for name, value in state.items() if isinstance(state, dict) else ():
                floats = isinstance(value, Tensor) and value.is_floating_point()
                if floats and name not in _MOMENTS and value.shape == getattr(weight, "shape", None):
                    entries[name][id(value)] = weight, value
    copies: dict[int, list[Tensor]] = defaultdict(list)
    for pairs in entries.values():
        votes = [
            _is_copy(local_shard(value), local_shard(weight))
            for weight, value in pairs.values()
            if weight.ndim > 1
        ]
        if 2 * sum(votes) > len(votes):
            for weight, value in pairs.values():
                copies[id(weight)].append(value)
    return dict(copies)


@torch.no_grad()
def _is_copy(value: Tensor, weight: Tensor) -> bool:
    value, weight = value.flatten().to(weight.device, torch.float32), weight.flatten().float()
    aligned = value @ weight >= _COPY_COSINE * value.norm() * weight.norm()
    return bool(aligned & (value.norm() >= _COPY_NORM * weight.norm()))


def repeat_on_copies(optimizer: Any, attach: Callable[..., object], *arguments: Any) -> None:
    """Have each copy or pickle of the optimizer call ``attach(copy, *arguments)``, since torch drops hooks.

    The arguments are copied too. Pickles name ``attach`` and `_rebuild`, so neither may move.
    """
    if not isinstance(vars(optimizer).get("__reduce_ex__"), _Reducer):
        vars(optimizer)["__reduce_ex__"] = _Reducer(optimizer)
    vars(optimizer)["__reduce_ex__"].calls[attach] = arguments


class _Reducer:
    """Replaces one optimizer's ``__reduce_ex__``, which ``copy`` and ``pickle`` look up on the object."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer
        self.calls: dict[Callable[..., object], tuple[Any, ...]] = {}

    def __call__(self, protocol: int) -> tuple[Any, ...]:
        state = {key: value for key, value in self._optimizer.__getstate__().items() if value is not self}
        return _rebuild, (type(self._optimizer), state, self.calls)


def _rebuild(kind: Any, state: dict[str, Any], calls: dict[Callable[..., object], tuple[Any, ...]]) -> Any:
    optimizer = kind.__new__(kind)
    optimizer.__setstate__(state)
    for attach, arguments in calls.items():
        attach(optimizer, *arguments)
    return optimizer
