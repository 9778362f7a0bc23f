"""``attention_temperature``: divide attention logits by one value, or by values per layer or head.

Capture asks for a temperature at each attention call, so no weight changes. Which modules hold attention is
known only once they run: an entry that matched none is refused after the first forward pass.
"""

import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook

from ..capture import intercept
from ..module_names import all_names
from ..patterns import matches
from .recomputation import RecomputeGuard

Value = float | Sequence[float] | Tensor
Temperature = Value | Mapping[str, Value]

_LATER_CALL = re.compile(r"/\d+$")  # a module's second attention call is named "module/2"


@contextmanager
def attention_temperature(model: nn.Module, tau: Temperature) -> Iterator[None]:
    """Divide the attention logits of ``model`` by ``tau`` inside the block, as dividing the queries would.

    Above 1 flattens attention and below 1 sharpens it. Masks and position biases are added afterwards,
    unscaled. Nested blocks multiply. Under activation checkpointing, keep ``backward()`` in the block.

    Args:
        tau: A number; one number per head; or a mapping to either from layer names, as ``measure`` gives
            them, or globs on them. A layer takes the entry with its own name, else the last that matches,
            else 1. A tensor that requires a gradient gets one.
    """
    temperatures = _Temperatures(model, tau)
    with (
        temperatures.guard,
        intercept(model, temperature=temperatures.temperature, miss=temperatures.miss),
        register_module_forward_hook(temperatures.after_call),
    ):
        yield
    temperatures.check_used()
    if idle := [entry.label for entry in temperatures.entries if not entry.used]:
        warnings.warn(
            f"{', '.join(idle)} had no effect: no attention ran in that part of {type(model).__name__} "
            "inside the block. Unless it was skipped (LayerDrop), call it as model(...), not "
            "model.forward(...), and on this copy of the model.",
            stacklevel=3,
        )


@dataclass(eq=False)
class _Entry:
    """One item of ``tau``."""

    label: str  # as the user wrote it
    pattern: str
    values: Tensor | None  # [1] or [heads]; None where all are 1
    ran: bool = False  # a module that it matches was called
    used: bool = False  # and held attention


class _Temperatures:
    """Gives each layer its entry of ``tau``, and notices the entries that no layer takes."""

    def __init__(self, model: nn.Module, tau: Temperature) -> None:
        names, self._aliases = all_names(model)
        self.guard = RecomputeGuard()
        self._model = model
        self._by_layer: dict[str, Tensor | None] = {}
        # A copy from the host at every layer would stall a GPU.
        device = next((p.device for p in model.parameters() if p.is_cuda), torch.device("cpu"))
        if not isinstance(tau, Mapping):
            self.entries = [_Entry("tau", "*", _checked_values("tau", tau, device))]
        elif tau:
            self.entries = [self._entry(key, value, [*names.values()], device) for key, value in tau.items()]
        else:
            raise ValueError("tau is an empty mapping. Pass a number, or map layer names to temperatures.")
        self._by_module = {
            key: [entry for entry in self.entries if self._covers(entry.pattern, name)]
            for key, name in names.items()
        }
        self._waiting = {id(module): module for module in model.modules() if not _is_plain(module)}
        if not self._waiting:
            raise ValueError(f"{type(model).__name__} has no attention, so no temperature can be set on it.")

    def temperature(self, layer: str, heads: int) -> Tensor | None:
        """Return a layer's temperatures [heads], or None to leave it alone."""
        values = self._look_up(layer)
        if values is None:
            return None
        if len(values) not in (1, heads):
            raise ValueError(
                f"tau has {len(values)} values for {self._name(layer)}, which has {heads} heads. A sequence "
                "gives one value per head; for one per layer, pass a mapping from layer names."
            )
        self.guard.note_attention(self._name(layer))
        return values.expand(heads)

    def miss(self, layer: str, reason: str) -> None:
        """Raise if a temperature applies to a layer that cannot take one."""
        if self._look_up(layer) is not None:
            raise ValueError(
                f"No temperature can be set on {self._name(layer)}: {reason.partition('. ')[0]}. Run it "
                f"with SDPA or eager attention, unscripted, or leave it out: tau={{'*': ..., {layer!r}: 1}}."
            )

    def after_call(self, module: nn.Module, *_: Any) -> None:
        """Note that a module has run, as a global forward hook."""
        for entry in self._by_module.get(id(module), ()):
            entry.ran = True
        self._waiting.pop(id(module), None)
        if module is self._model:  # fail on the first step of a long run, not when it ends
            self.check_used()

    def check_used(self) -> None:
        """Raise for an entry whose modules have run without any attention."""
        for entry in self.entries:
            if entry.ran and not entry.used and not self._perhaps_dropped(entry):
                found = list(self._by_layer)
                raise ValueError(
                    f"{entry.label} matches no attention layer. Those that ran have names such as "
                    f"{found[0]!r}; stabilizer.measure(model) lists them."
                    if found
                    else f"No attention ran in {type(self._model).__name__}, so {entry.label} had no effect. "
                    "It applies to scaled_dot_product_attention, nn.MultiheadAttention, flex_attention and "
                    "softmax attention written out in PyTorch, not to custom kernels, and only in modules "
                    "called as model(...), not model.forward(...)."
                )

    def _perhaps_dropped(self, entry: _Entry) -> bool:
        """Return whether a part that it matches has yet to run, as LayerDrop skips layers at random."""
        waiting = (key for key, module in self._waiting.items() if module.training)
        return any(entry in self._by_module[key] for key in waiting if key != id(self._model))

    def _look_up(self, layer: str) -> Tensor | None:
        if layer not in self._by_layer:
            self._by_layer[layer] = None
            module = _LATER_CALL.sub("", layer)
            modules = self._spellings(module)
            layers = [name + layer.removeprefix(module) for name in modules]
            for entry in sorted(self.entries, key=lambda entry: entry.pattern in layers):
                if matches(entry.pattern, *layers, *modules):
                    entry.used = True
                    self._by_layer[layer] = entry.values
        return self._by_layer[layer]

    def _spellings(self, module: str) -> list[str]:
        return [module, *self._aliases.get(module, ())]

    def _covers(self, pattern: str, module: str) -> bool:
        return matches(_LATER_CALL.sub("", pattern), *self._spellings(module))

    def _name(self, layer: str) -> str:
        return repr(layer) if layer else type(self._model).__name__

    def _entry(self, key: Any, value: Value, names: list[str], device: torch.device) -> _Entry:
        example = next((name for name in names if re.search(r"(attn|attention)$", name, re.I)), names[-1])
        if not isinstance(key, str):
            raise TypeError(f"tau's keys are layer names or globs, such as {example!r}, not {key!r}.")
        if not any(self._covers(key, name) for name in names):
            raise ValueError(
                f"tau names an unknown layer, {key!r}. Keys match module names, like {example!r}."
            )
        return _Entry(f"tau[{key!r}]", key, _checked_values(f"tau[{key!r}]", value, device))


def _checked_values(label: str, value: Any, device: torch.device) -> Tensor | None:
    """Return temperatures as [1] or [heads], or None if all are 1. Raise for any that is not valid."""
    try:
        with torch.inference_mode(False):
            numbers = torch.as_tensor(value, dtype=torch.float64, device="cpu").detach().clone()
    except (TypeError, ValueError, RuntimeError):
        numbers = None
    if numbers is None or isinstance(value, bool):
        raise TypeError(f"{label} must be a number, or one number per head, got {value!r}.")
    if numbers.ndim > 1 or not numbers.numel():
        raise ValueError(f"{label} must be a number, or one per head, got shape {tuple(numbers.shape)}.")
    factors = 1 / numbers.float()  # as attention will get them
    if not (factors.isfinite() & (factors > 0)).all():
        raise ValueError(f"{label} must be positive and finite, got {numbers.tolist()}. 1 changes nothing.")
    if isinstance(value, Tensor) and value.requires_grad:
        return value.view(-1)  # a view, so that it follows an optimizer's steps
    return None if (numbers == 1).all() else numbers.to(device).view(-1)


def _is_plain(module: nn.Module) -> bool:
    """Return whether it is one of PyTorch's own layers, known to hold no attention of its own."""
    own = type(module).__module__.startswith("torch.nn.modules.") and "forward" not in vars(module)
    return own and not isinstance(module, nn.MultiheadAttention)
