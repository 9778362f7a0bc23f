"""Make one ``optimizer.step()`` leave the weights and the optimizer's state as they are."""

from collections.abc import Callable
from contextlib import ExitStack
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._torch import is_nested_step, is_priming_optimizer, move_step_hook_outward, skips_on_device
from ..optimizers import Arguments, held_weights, innermost, unwrapped

_FRAMEWORKS = ("accelerate.", "lightning", "pytorch_lightning.", "deepspeed.")  # whose wrappers must run


class _SkippedStep(BaseException):
    """Leaves a step before it has changed anything. Its one argument is what the step's closure returned."""


class SkipHooks:
    """Asks ``is_bad`` before each step, outside all other hooks. It returns a flag on the device, or None.

    A fused optimizer of torch takes that flag as it takes a GradScaler's, with no wait. torch's others are
    shown no gradients. Any other may count its steps or decay its weights even so, and so is not run at all.
    """

    def __init__(self, optimizer: Any, is_bad: Callable[[Optimizer], Tensor | None]) -> None:
        self._optimizer, self._is_bad = innermost(optimizer), is_bad
        layers = [one for one in unwrapped(optimizer) if not type(one).__module__.startswith(_FRAMEWORKS)]
        self._foreign = next((one for one in layers if not _has_torch_step(one)), None)
        self._attached, self._undo = ExitStack(), ExitStack()
        self._handle: Any = None
        self._can_leave = False  # whether a wrapper is there to catch `_SkippedStep`
        for method in (self._before_step, self._after_step, self._decide):
            setattr(self, method.__name__, torch.compiler.disable(method))

    def attach(self) -> None:
        """Put the hooks on, or back outside any that were added since."""
        optimizer = self._optimizer
        if self._handle is None:
            self._handle = self._attached.enter_context(optimizer.register_step_pre_hook(self._before_step))
            self._attached.enter_context(optimizer.register_step_post_hook(self._after_step))
            if self._foreign is not None:
                self._wrap_step(self._foreign)
        move_step_hook_outward(optimizer, self._handle)

    def detach(self) -> None:
        self.undo()
        self._attached.close()
        self._handle = None

    def undo(self) -> None:
        """Give the optimizer its gradients and its own flag back, also after a step that has failed."""
        self._undo.close()

    def _wrap_step(self, optimizer: Any) -> None:
        inner, own = optimizer.step, vars(optimizer).get("step")

        def step(_: Any, *args: Any, **kwargs: Any) -> Any:
            self._can_leave = True
            try:
                return inner(*args, **kwargs)
            except _SkippedStep as skipped:
                return skipped.args[0]
            finally:
                self._can_leave = False

        def unwrap() -> None:
            if vars(optimizer).get("step") is method:  # or a scheduler has wrapped it, and it stays
                setattr(optimizer, "step", own) if own else delattr(optimizer, "step")

        vars(step).update(getattr(inner, "__dict__", {}))  # a scheduler looks for its mark
        vars(step).pop("__wrapped__", None)
        optimizer.step = method = MethodType(step, optimizer)
        self._attached.callback(unwrap)

    def _before_step(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Arguments | None:
        if self._is_nested() or (not optimizer.state and is_priming_optimizer()):
            return None
        self.undo()
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if not callable(closure):
            self._decide(None)
            return None

        def decided(*given: Any, **named: Any) -> Any:
            self.undo()
            self._decide(loss := closure(*given, **named))
            return loss

        return (
            (args, kwargs | {"closure": decided})
            if "closure" in kwargs
            else ((args[0], decided, *args[2:]), kwargs)
        )

    def _after_step(self, *_: object) -> None:
        if not self._is_nested():
            self.undo()

    def _is_nested(self) -> bool:
        return self._foreign is not None and is_nested_step(self._optimizer)

    def _decide(self, closure_loss: Any) -> None:
        optimizer = self._optimizer
        if (is_bad := self._is_bad(optimizer)) is None:
            return
        if self._takes_flag():
            own = vars(optimizer)
            scalers = own.get("found_inf")
            self._undo.callback(own.update, found_inf=scalers) if "found_inf" in own else self._undo.callback(
                own.pop, "found_inf"
            )
            own["found_inf"] = (
                is_bad if scalers is None else is_bad | scalers.to(is_bad.device).bool()
            ).float()
        elif is_bad:
            if self._can_leave:
                raise _SkippedStep(closure_loss)
            for weight in held_weights(optimizer):
                self._undo.callback(setattr, weight, "grad", weight.grad)
                weight.grad = None

    def _takes_flag(self) -> bool:
        """Not in a first step, which would leave a fused SGD with uninitialised momentum."""
        return self._foreign is None and skips_on_device(self._optimizer) and self._has_state()

    def _has_state(self) -> bool:
        optimizer = self._optimizer
        if not isinstance(optimizer, torch.optim.SGD):
            return bool(optimizer.state)
        weights = (
            weight for group in optimizer.param_groups if group["momentum"] for weight in group["params"]
        )
        return all(weight.grad is None or optimizer.state.get(weight) for weight in weights)


def _has_torch_step(optimizer: Any) -> bool:
    return str(getattr(type(optimizer).step, "__module__", "")).startswith("torch.")
