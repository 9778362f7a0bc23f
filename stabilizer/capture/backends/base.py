"""The interface of every kind of attention."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from typing import Any

import torch
from torch import nn

from ..._torch import CompiledCall, operator_schema
from ...records import AttentionCall
from ..listeners import Frame, has_temperature, report, thread, wants_zero_logits
from ..tracing.origins import Origins
from .pairing import report_kernel
from .temperature import Factors, refuse_temperature, try_temperature

Arguments = dict[str, Any]


@dataclass(frozen=True)
class Invocation:
    """One call of a function, an operator or a module, as the model made it."""

    function: Any
    args: tuple[Any, ...]
    kwargs: Arguments
    origins: Origins = field(default_factory=Origins)  # of its tensors; empty in compiled code
    parameters: tuple[str, ...] = ()  # the names of the positional arguments

    @cached_property
    def arguments(self) -> Arguments:
        """All arguments by name. Those of a torch operator include its defaults."""
        positional = dict(zip(self.parameters, self.args, strict=False))
        return operator_defaults(self.function) | positional | self.kwargs

    def replacing(self, **changed: Any) -> "Invocation":
        """Return the same call with other values for some of the arguments that it was given."""
        named = [changed.get(name, value) for name, value in zip(self.parameters, self.args, strict=False)]
        kwargs = {name: changed.get(name, value) for name, value in self.kwargs.items()}
        return replace(self, args=(*named, *self.args[len(named) :]), kwargs=kwargs)

    def run(self) -> Any:
        """Make the call."""
        return self.function(*self.args, **self.kwargs)


class Backend(ABC):
    """One kind of attention. A kernel that is a torch operator needs only `matches` and `read`.

    By default the kernel is opaque: it is measured, eager and compiled, and refuses a temperature.
    """

    # The names of the function's positional arguments. Those of a torch operator come from its schema.
    parameters: tuple[str, ...] = ()
    # Whether `read` depends on ``call.origins``. Compiled code has none, and is then replayed uncompiled.
    needs_tracing = False

    def matches(self, function: Any) -> bool:
        """Return whether this torch function or operator is the attention. Every torch call is asked."""
        return False

    def matches_module(self, module: nn.Module) -> bool:
        """Return whether this module's whole forward is the attention, for a kernel that is no operator.

        The module is then ``call.function``.
        """
        return False

    @abstractmethod
    def read(self, call: Invocation) -> AttentionCall:
        """Describe the call, with queries [B, H, T, D] and keys [B, H / groups, S, D], or raise Unmeasurable.

        It runs without gradients. It must not change its arguments, and should not wait for the device.
        """

    def count_heads(self, call: Invocation) -> int:
        """Return the number of query heads on this rank."""
        return self.read(call).shape[1]

    def with_zero_logits(self, call: Invocation) -> Invocation:
        """Return the call with zeros for its queries and keys, which are taken to be its first two arguments.

        QK-clip uses it to learn whether their weights feed anything else.
        """
        names = call.kwargs.keys() & {"query", "key", "q", "k"}
        zeros = {name: torch.zeros_like(call.kwargs[name]) for name in names}
        args = (*map(torch.zeros_like, call.args[:2]), *call.args[2:])
        return replace(call, args=args, kwargs=call.kwargs | zeros)

    # How a call is run. Few backends override these.

    def bind(self, function: Any, args: tuple[Any, ...], kwargs: Arguments, origins: Origins) -> Invocation:
        """Give the arguments of a matching call their names."""
        parameters = self.parameters or tuple(operator_defaults(function))
        return Invocation(function, args, kwargs, origins, parameters)

    def run(self, call: Invocation, frame: Frame) -> Any:
        """Run a matching call in the model's place, and return its result."""
        if not wants_zero_logits(frame):
            return self.run_and_report(call, frame)
        frame.calls += 1
        with torch.no_grad():  # or flex would build the whole matrix
            return self.with_zero_logits(call).run()

    def run_and_report(self, call: Invocation, frame: Frame) -> Any:
        """Run the call, tell the listeners, and return its result."""
        if has_temperature():
            refuse_temperature(frame, self.count_heads(call))
        result = call.run()
        report_kernel(frame, partial(self.read, call))
        return result

    def before_forward(self, call: Invocation, frame: Frame) -> tuple[Any, ...] | None:
        """Prepare the call of a matching module, and return other positional arguments or None.

        ``call`` has no keyword arguments yet, since a global pre-hook is not given them.
        """
        if has_temperature():
            refuse_temperature(frame, self.count_heads(call))
        return self.with_zero_logits(call).args if wants_zero_logits(frame) else None

    def after_forward(self, call: Invocation, frame: Frame) -> None:
        """Tell the listeners of a matching module's call."""
        report_kernel(frame, partial(self.read, call))

    # Hooks for attention that is more than one visible call. They do nothing by default.

    def for_forward_pass(self) -> "Backend":
        """Return the instance for one forward pass: a new one, if it keeps notes on the tensors."""
        return self

    def follow(self, name: str, args: tuple[Any, ...], result: Any, origins: Origins) -> bool:
        """Look at an operation that no backend matched. Return True to keep it from being traced."""
        return False

    def has_fast_path(self, module: nn.Module) -> bool:
        """Return whether a function mode would change how this module runs. If so, a replay measures it."""
        return False

    def while_uncompiled(self) -> AbstractContextManager[object]:
        """Return a context to hold for as long as compilation is turned off."""
        return nullcontext()

    def matches_compiled_function(self, name: str) -> bool:
        """Return whether a compiled function of this name is the attention, and nothing more."""
        return False

    def report_compiled_function(self, compiled: CompiledCall, frame: Frame, origins: Origins) -> None:
        """Report a finished call of such a function. Compilation is turned off meanwhile."""
        return None


class TorchFunctionBackend(Backend):
    """A function of PyTorch's own. Autograd sees a change to its arguments, so it takes a temperature."""

    needs_tracing = True

    @abstractmethod
    def with_temperature(self, call: Invocation, factors: Factors) -> Invocation:
        """Return the call with each head's logits multiplied by its factor."""

    def run_and_report(self, call: Invocation, frame: Frame) -> Any:
        if has_temperature():
            call = try_temperature(frame, call, self.with_temperature)
        if thread.differentiating:  # that replay ends at the report, before flex builds the whole matrix
            report(frame, partial(self.read, call))
            return call.run()
        result = call.run()
        report(frame, partial(self.read, call))
        return result


def operator_name(function: Callable[..., Any]) -> str | None:
    """Return "namespace::name" for a torch operator, as a packet or an overload, and else None."""
    schema = operator_schema(function)
    return None if schema is None else schema.name


def operator_defaults(function: Callable[..., Any]) -> Arguments:
    """Return each argument of a torch operator, in order, with its default or None. Others have none."""
    return {} if operator_schema(function) is None else dict(_schema_defaults(function))


@lru_cache(maxsize=64)
def _schema_defaults(operator: Any) -> tuple[tuple[str, Any], ...]:
    schema = operator_schema(operator)
    assert schema is not None
    return tuple((argument.name, argument.default_value) for argument in schema.arguments)
