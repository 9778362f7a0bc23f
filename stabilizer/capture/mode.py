"""The function mode that recognises attention among a model's operations.

A `TorchFunctionMode` sees every torch call with its arguments, so no model needs changing. A fused kernel is
known by its function. For attention that is written out, the mode follows products into a softmax, and the
softmax's weights into the next product. Attention over a graph is recognised only to say that it is left out.
"""

import weakref
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from .._torch import EXPORTED_SDPA
from . import fused, handwritten, kernels, multihead
from .fused import SPLIT_SEQUENCES, Unmeasurable
from .handwritten import Softmax
from .listeners import Frame, factors, is_blanked, is_exchange, listeners, report, tempering, thread
from .origins import Origins
from .traces import PRODUCTS, Traces, operands

_KINDS: dict[Callable[..., Any], ModuleType] = {
    F.scaled_dot_product_attention: fused,
    EXPORTED_SDPA: fused,
    F.multi_head_attention_forward: multihead,
}
_SUMS_BY_INDEX = frozenset({"scatter_add", "scatter_reduce", "index_add"})
_GRAPH = "it takes a softmax over a graph's edges or nodes. Only attention over sequences is supported"
_UNTRACED = (
    "its scores are not a batched product of queries and keys, as in graph attention. That is not supported"
)
_LINEAR = "it takes a softmax before it multiplies queries and keys. Linear attention is not supported"


class AttentionMode(TorchFunctionMode):
    """Runs every operation as it is, unless a temperature is in force, and reports the attention."""

    def __init__(self) -> None:
        super().__init__()
        self.origins = Origins()
        self._traces = Traces()
        self._weights = WeakIdKeyDictionary()  # softmax output -> [(Softmax or why it is declined, Frame)]
        self._exponential: Callable[[], Tensor | None] = lambda: None  # the latest, weakly

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if not thread.frames:
            return func(*args, **kwargs)
        frame = thread.frames[-1]
        name = getattr(func, "__name__", "").strip("_")
        if func in _KINDS:
            return self.attend(_KINDS[func], frame, func, args, kwargs)
        if kernels.is_kernel(func):
            if is_blanked(frame):
                return _attend_blankly(frame, func, args, kwargs)
            return kernels.attend(frame, func, args, kwargs, self.origins)
        if name == "softmax":
            return self._softmax(frame, func, args, kwargs)
        if is_exchange(name):
            frame.exchanged = True
            for earlier in range(frame.calls):
                _decline(Frame(frame.module, calls=earlier), SPLIT_SEQUENCES)
        result = func(*args, **kwargs)
        if name == "get" and not isinstance(result, Tensor):  # .shape and .dtype, but not .mT
            return result
        if len(self._weights) and self._follow_weights(name, args, result):
            return result
        if name == "exp":
            self._exponential = weakref.ref(result)
        elif name in _SUMS_BY_INDEX and len(args) > 3 and args[3] is self._exponential():
            _decline(frame, _GRAPH)  # the denominator of a softmax over each node's edges
        try:
            self.origins.record(name, args, kwargs, result, frame)
            self.origins.choices.record(name, args, result, self.origins, self._traces)
            self._traces.record(name, func, args, kwargs, result)
            frame.multiplied |= name in PRODUCTS and result in self._traces
        except Exception:
            # Tensors with no ordinary shape (nested, sparse). Untraced scores are still measured.
            return result
        return result

    def attend(
        self, kind: ModuleType, frame: Frame, func: Callable[..., Any], args: tuple[Any, ...], kwargs: Any
    ) -> Any:
        if is_blanked(frame):
            return _attend_blankly(frame, func, args, kwargs)
        arguments = dict(zip(kind.PARAMETERS, args, strict=False)) | kwargs
        if tempering():
            arguments = _tempered(kind, arguments, self.origins, frame)
            args = (
                *(arguments[name] for name in kind.PARAMETERS[: len(args)]),
                *args[len(kind.PARAMETERS) :],
            )
            kwargs = {name: arguments[name] for name in kwargs}
        if thread.differentiating:  # it ends at the report, and flex would build the whole matrix before that
            report(frame, lambda: kind.read(arguments, self.origins))
            return func(*args, **kwargs)
        result = func(*args, **kwargs)
        report(frame, lambda: kind.read(arguments, self.origins))
        return result

    def _softmax(self, frame: Frame, func: Callable[..., Any], args: tuple[Any, ...], kwargs: Any) -> Any:
        scores = args[0] if args else None
        axis = args[1] if len(args) > 1 else kwargs.get("dim")
        trace = self._traces.get(scores)
        if not isinstance(scores, Tensor) or not isinstance(axis, int):
            return func(*args, **kwargs)
        if trace is None and not (scores.ndim > 3 and frame.multiplied):
            weights = func(*args, **kwargs)
            if scores in self.origins and scores.ndim > 1 and scores.size(-1) == scores.size(-2) > 1:
                self._weights[weights] = [(_UNTRACED, frame)]  # perhaps a graph's, as a matrix
            elif scores.ndim > 3 and sum(map(bool, self.origins.features(scores) or ())) > 1:
                self._weights[weights] = [(_LINEAR, frame)]  # of queries or keys, split into heads
            return weights
        if is_blanked(frame):
            frame.calls += 1
            return func(torch.zeros_like(scores), *args[1:], **kwargs)
        softmax = Softmax(scores, axis % scores.ndim, trace)
        if tempering() and trace is not None:
            softmax = _tempered(handwritten, softmax, self.origins, frame)
        weights = func(softmax.scores, *args[1:], **kwargs)
        if trace is not None and frame.named_attention:  # evidence enough, wherever the weights go
            report(frame, partial(handwritten.read, softmax, self.origins))
            self._weights[weights] = []
        else:
            self._weights[weights] = [(softmax, frame)]
        return weights

    def _follow_weights(self, name: str, args: tuple[Any, ...], result: Any) -> bool:
        """Carry softmax outputs through dropout and casts, and report them once they multiply values."""
        product = name in PRODUCTS
        for operand in operands(name, args) if product else args[:2]:
            if not isinstance(operand, Tensor) or operand not in self._weights:
                continue
            if product and self._weights[operand]:
                softmax, frame = self._weights[operand].pop()
                thread.frames[-1].attended = True  # the softmax may have had a submodule to itself
                if isinstance(softmax, str):
                    _decline(frame, softmax)
                    return False
                if tempering() and softmax.trace is None:  # refused, if a temperature applies here
                    _tempered(handwritten, softmax, self.origins, frame)
                report(frame, partial(handwritten.read, softmax, self.origins))
            elif not product and isinstance(result, Tensor) and result.ndim > 2:
                if result.numel() > operand.numel():  # mixed into something else
                    return False
                self._weights[result] = self._weights[operand]
            return True
        return False


def _attend_blankly(frame: Frame, func: Callable[..., Any], args: tuple[Any, ...], kwargs: Any) -> Any:
    """Run a fused attention with zeros for its queries and keys, which every kind takes first."""
    frame.calls += 1
    with torch.no_grad():  # or flex would build the whole matrix
        if func is F.multi_head_attention_forward:
            return func(**multihead.blanked(dict(zip(multihead.PARAMETERS, args, strict=False)) | kwargs))
        zeros = {name: torch.zeros_like(kwargs[name]) for name in kwargs.keys() & {"query", "key", "q", "k"}}
        return func(*map(torch.zeros_like, args[:2]), *args[2:], **kwargs | zeros)


def _decline(frame: Frame, reason: str) -> None:
    """Tell all who listen. A temperature that applies to the layer raises."""
    frame.attended = True
    for listener in listeners:
        if listener.miss is not None and (layer := frame.layer(listener)) is not None:
            listener.miss(layer, reason)


def _tempered(kind: ModuleType, attention: Any, origins: Origins, frame: Frame) -> Any:
    try:
        return kind.temper(attention, origins, partial(factors, frame))
    except Unmeasurable as error:
        reason = str(error)
    for listener in listeners:
        if listener.temperature and listener.miss and (layer := frame.layer(listener)) is not None:
            listener.miss(layer, reason)  # raises, unless the layer is left out
    return attention
