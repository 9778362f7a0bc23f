"""The optimizers that users hand over, and the closures that their steps run."""

from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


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
    inner = getattr(optimizer, "optimizer", None)
    return [optimizer, *(unwrapped(inner) if hasattr(inner, "param_groups") else [])]


def innermost(optimizer: Any) -> Optimizer:
    """The one to put hooks on: the wrappers of Fabric and Accelerate run none of their own."""
    inner: Optimizer = unwrapped(optimizer)[-1]
    return inner


def zero_optimizer(optimizer: Any) -> Any:
    """DeepSpeed's own layer around the optimizer, if it has one."""
    ours = [one for one in unwrapped(optimizer)[:-1] if type(one).__module__.startswith("deepspeed.")]
    return ours[-1] if ours else None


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
