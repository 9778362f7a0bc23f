"""Who is listening, and where in the model each thread is.

Each open `intercept` block is a `Listener`. All share one set of hooks, so that measuring and temperatures
can overlap. Each thread keeps a `Frame` for every module call under way, and an attention call takes its name
from the innermost.
"""

import re
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from .._torch import in_backward, in_context_parallel, in_pipeline_rehearsal, without_dispatch_modes
from ..records import AttentionCall
from .errors import SPLIT_SEQUENCES, Unmeasurable, failure_reason

_ATTENTION_CLASS = re.compile(r"(Attention|Attn|MHA)\d*$")
_POINT_TO_POINT = ("all_to_all", "alltoall", "isend", "irecv", "send", "recv")


AfterForward = Callable[[nn.Module, tuple[Any, ...], dict[str, Any]], None]
ReadOutput = Callable[[nn.Module, tuple[Any, ...], dict[str, Any], Any], None]


@dataclass(frozen=True, eq=False)
class Listener:
    """What to do with the attention of one model."""

    modules: frozenset[int]  # ids of all its modules that can hold attention
    names: Mapping[int, str]  # those chosen
    observe: Callable[[str, AttentionCall], None] | None = None
    miss: Callable[[str, str], None] | None = None  # (layer, why it was not measured)
    temperature: Callable[[str, int], Tensor | None] | None = None  # (layer, heads) -> [heads] or None
    originals: Mapping[int, nn.Module] = field(default_factory=dict)  # its modules, by ``replica_key``
    compiled_sites: dict[Any, Any] = field(default_factory=dict)  # as earlier steps have found them
    after_forward: AfterForward | None = None  # (module, args, kwargs), as each forward ends
    outputs: Mapping[int, ReadOutput] = field(default_factory=dict)  # by the id of any of its modules
    zeroed_layer: str | None = None  # whose logits are to be all zeros, in a replay


@dataclass(eq=False)
class Frame:
    """One running call of a module."""

    module: nn.Module
    replica: nn.Module | None = None  # what runs in its place under nn.DataParallel
    calls: int = 0  # attention calls of its own so far
    attended: bool = False  # here or in a submodule
    multiplied: bool = False  # it has taken a product of two activations
    exchanged: bool = False  # it has swapped tensors with other ranks, as ring attention and Ulysses do
    on_fast_path: bool = False  # it runs untouched, and a replay measures it afterwards
    called: set[int] = field(default_factory=set)  # the ids of the modules that ran inside it, if so
    exits: ExitStack = field(default_factory=ExitStack)

    @property
    def has_attention_class_name(self) -> bool:
        """Whether the module's class has a name such as ``LlamaAttention``."""
        return bool(_ATTENTION_CLASS.search(type(self.module).__name__))

    def layer(self, listener: Listener) -> str | None:
        """Return the name of the next attention call: the module's, then ``name/2`` and so on.

        It is None if the listener has not chosen the module.
        """
        name = listener.names.get(id(self.module))
        return name if name is None or not self.calls else f"{name}/{self.calls + 1}"


class _Thread(threading.local):
    """Where one thread is in the model, and what it is doing there."""

    def __init__(self) -> None:
        self.frames: list[Frame] = []
        self.suspended = False  # inside a module that must run exactly as it does unobserved
        self.replaying = False  # inside `replay`
        self.differentiating = False  # calls are read with gradients, for `LayerReplay`


listeners: list[Listener] = []
thread = _Thread()
_reporting = threading.RLock()  # replicas run in threads


def observers() -> list[Listener]:
    """Return the listeners that measure. None do in backward, where checkpointing repeats a call."""
    return [] if in_backward() else [listener for listener in listeners if listener.observe is not None]


def is_watched(module: nn.Module) -> bool:
    """Return whether the module belongs to a model that somebody listens to, and can hold attention."""
    return any(id(module) in listener.modules for listener in listeners)


def is_point_to_point(operation: str) -> bool:
    """Return whether an operation hands tensors to single ranks. Sharded weights need no such thing."""
    return operation.startswith(_POINT_TO_POINT)


def wants_zero_logits(frame: Frame) -> bool:
    """Return whether a replay wants zeros for the queries and keys of the frame's next attention call."""
    return any(one.zeroed_layer is not None and frame.layer(one) == one.zeroed_layer for one in listeners)


def has_temperature() -> bool:
    """Return whether any temperature is in force."""
    return any(listener.temperature is not None for listener in listeners)


@contextmanager
def untracked() -> Iterator[None]:
    """Compute without a trace in autograd, autocast's weight cache or selective checkpointing's cache."""
    cached = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        with torch.set_grad_enabled(thread.differentiating), without_dispatch_modes():
            yield
    finally:
        torch.set_autocast_cache_enabled(cached)


def report(frame: Frame, read: Callable[[], AttentionCall]) -> None:
    """Give one attention call to the listeners that chose its module. A failure is passed on, not raised."""
    listening = [
        (listener, layer) for listener in observers() if (layer := frame.layer(listener)) is not None
    ]
    frame.calls += 1
    frame.attended = True
    if not listening or in_pipeline_rehearsal():
        return
    try:
        if in_context_parallel() or any(one.exchanged for one in (frame, *thread.frames[-2:])):
            raise Unmeasurable(SPLIT_SEQUENCES)
        with _reporting, untracked():
            call = read()
            for listener, layer in listening:
                assert listener.observe is not None
                listener.observe(layer, call)
    except Exception as error:
        for listener, layer in listening:
            if listener.miss is not None:
                listener.miss(layer, failure_reason(error))


def decline(frame: Frame, reason: str) -> None:
    """Tell the listeners why the frame's next attention call is left out. A temperature on it raises."""
    frame.attended = True
    for listener in listeners:
        if listener.miss is not None and (layer := frame.layer(listener)) is not None:
            listener.miss(layer, reason)


def report_missed(module: nn.Module, reason: str) -> None:
    """Tell the listeners that chose this module why it was not measured."""
    for listener in listeners:
        if listener.miss is not None and id(module) in listener.names:
            listener.miss(listener.names[id(module)], reason)


def unwind(depth: int) -> None:
    """End the module calls that a ``BaseException`` has left open: it skips the hooks that would."""
    while len(thread.frames) > depth:
        thread.frames.pop().exits.close()


def temperature_factors(frame: Frame, heads: int) -> Tensor | None:
    """Return what the temperatures multiply the next attention call's logits by: [heads], or None."""
    total = None
    for listener in listeners:
        if listener.temperature is not None and (layer := frame.layer(listener)) is not None:
            temperature = listener.temperature(layer, heads)
            if temperature is not None:
                total = 1 / temperature if total is None else total / temperature
    return total
