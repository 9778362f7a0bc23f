"""What this rank knows of each attention layer's rows, and why it cannot clip some.

A layer is probed when it is first seen. One batch may not use all of its weights, so it can be probed again,
and what is found adds up.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import nn

from ..capture import failure_reason, replaying_layer
from ..distributed import Placement
from ..module_names import all_names
from .head_rows import SharedQueries, find_rows
from .probe import Inconclusive
from .scaling import HeadRows


class Outlook(Enum):
    """What becomes of a layer that cannot be clipped now."""

    NOT_RUN = auto()  # this rank has not run it yet, as under LayerDrop; the user is not told
    RETRY = auto()  # another batch may tell, so it is probed again
    UNSUPPORTED = auto()


class Blocker(NamedTuple):
    """Why a layer cannot be clipped now."""

    outlook: Outlook
    reason: str = ""

    def __str__(self) -> str:
        return f"{self.reason}, so it will be probed again" if self.outlook is Outlook.RETRY else self.reason


_NO_HOST = Blocker(
    Outlook.UNSUPPORTED,
    "it has no weights, or runs in compiled or replicated code that cannot be run a second time",
)


@dataclass
class Layer:
    """One attention layer, as far as the probes have shown it."""

    attention: nn.Module
    host: nn.Module | None  # the nearest module around it that has a matrix
    heads: int = 0  # on this rank
    rows: dict[str, HeadRows] = field(default_factory=dict)  # by the weight's name
    spares_keys: bool = False  # they serve more than its logits
    blocker: Blocker = _NO_HOST  # why there are no rows
    probe_is_due: bool = True


class LayerProber:
    """Probes each layer that is due, as its host's forward ends."""

    def __init__(self, placement: Placement) -> None:
        self.layers: dict[str, Layer] = {}  # those that have attended on this rank
        self._placement, self._model = placement, placement.model
        self._waiting: dict[str, Layer] = {}  # they have attended, and their host has not ended yet
        self._names: dict[int, str] = {}
        self._modules: dict[str, nn.Module] = {}

    def note_attention(self, name: str) -> None:
        """Note that this layer has just attended."""
        if name not in self.layers and (attention := self.module_of(name)) is not None:
            self.layers[name] = Layer(attention, self._find_host(name.partition("/")[0]))
        if name in self.layers and self.layers[name].probe_is_due:
            self._waiting[name] = self.layers[name]

    def probe_hosted(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Probe the waiting layers whose host is this module, whose forward was given these arguments."""
        for name in [name for name, layer in self._waiting.items() if layer.host is module]:
            layer = self._waiting.pop(name)
            if torch.is_inference_mode_enabled():
                layer.blocker = Blocker(Outlook.RETRY, "it ran in inference mode")
            else:
                self._probe(name, module, args, kwargs)

    def end_sample(self, *, probe_again: Iterable[str]) -> None:
        """Forget the layers whose host never ended, and make these layers due for another probe."""
        self._waiting.clear()
        for name in probe_again:
            if name in self.layers:
                self.layers[name].probe_is_due = True

    def module_of(self, layer: str) -> nn.Module | None:
        """Return the module that a layer is named for, or None if another pipeline stage has it."""
        name = layer.partition("/")[0]
        if name not in self._modules:
            self._names = all_names(self._model)[0]
            # A wrapper shares its name with the module inside it, which comes later and wins.
            self._modules = {self._names[id(module)]: module for module in self._model.modules()}
        return self._modules.get(name)

    def _probe(self, name: str, host: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        layer, suffix = self.layers[name], "".join(name.partition("/")[1:])
        layer.probe_is_due = False
        try:
            with replaying_layer(host, args, kwargs, layer.attention, suffix) as replay:
                found = find_rows(
                    replay,
                    split=self._placement.share(name).of > 1,
                    shared=_weights_outside(self._model, host),
                    spare_keys=layer.spares_keys,
                )
        except Exception as error:
            # Due at once, since the monitor may pass over the sample of a batch that was not finite.
            layer.probe_is_due = isinstance(error, Inconclusive)
            outlook = Outlook.RETRY if isinstance(error, Inconclusive) else Outlook.UNSUPPORTED
            layer.blocker = Blocker(outlook, failure_reason(error).rstrip("."))
            if isinstance(error, SharedQueries):
                layer.rows.clear()
            return
        if found.spares_keys != layer.spares_keys:  # what was found before has the wrong powers
            layer.rows.clear()
        layer.heads, layer.spares_keys = found.heads, found.spares_keys
        for rows in found.rows:
            layer.rows[f"{self._names[id(rows.module)]}.{rows.name}".lstrip(".")] = rows

    def _find_host(self, name: str) -> nn.Module | None:
        """Return the named module, or else the nearest around it, that can be called and has a matrix."""
        module = self._modules.get(name)
        is_callable = module is not None and type(module).forward is not nn.Module.forward
        if module is not None and is_callable and any(weight.ndim > 1 for weight in module.parameters()):
            return module
        return self._find_host(name.rpartition(".")[0]) if name else None


def _weights_outside(model: nn.Module, host: nn.Module) -> set[int]:
    """Return the ids of the weights that the model leads to without going through ``host``."""
    weights, seen, pending = set[int](), {id(host)}, [model]
    while pending:
        if id(module := pending.pop()) not in seen:
            seen.add(id(module))
            weights.update(map(id, module.parameters(recurse=False)))
            pending += module.children()
    return weights
