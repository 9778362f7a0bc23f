"""A wrapped layer: the user's own module, with its class swapped for a subclass that computes the weight.

`torch.nn.utils.parametrize` does the same, but its modules cannot be pickled and its copies share a class.
"""

import functools
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from .._torch import in_func_transform
from ..distributed import is_managed_by_fsdp
from . import optimizer_hooks
from .export import is_being_exported
from .linear import scaled_linear
from .power_iteration import syncs
from .readonly import read_only, refuse_write
from .state import (
    FROBENIUS,
    Parts,
    all_keys,
    completed,
    followed,
    is_whole,
    keys,
    merged,
    multiply_out,
    parts_of,
    split,
)
from .tracker import Singular, Tracker, resolve_in_graph

_COMPLETED = ("raw", "u", FROBENIUS, "leaders")


class Wrapped(nn.Module):
    """Mixed in before the layer's own class. Reading `layer.weight` gives Ŵ, so any forward works."""

    _plain_class: ClassVar[type[nn.Module]]
    _wrapped_names: ClassVar[tuple[str, ...]]
    _trackers: dict[str, Tracker]

    def _get_name(self) -> str:
        return f"SigmaReparam{self._plain_class.__name__}"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _blank, (self._plain_class, self._wrapped_names), self.__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for name in self._wrapped_names:
            _complete(self, name)

    def __prepare_scriptable__(self) -> None:
        raise RuntimeError("TorchScript cannot compile σReparam layers. Call merge_reparam(model) first.")

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._wrapped_names:
            refuse_write()
        super().__setattr__(name, value)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Let `.half()` and `.bfloat16()` cast W, but not the few numbers that need their precision."""
        small = [part for name in self._wrapped_names for part in _own_small_parts(self, name)]
        precise = {id(tensor) for part in small for tensor in (part, part.grad)}

        def convert(tensor: Tensor) -> Tensor:
            converted = fn(tensor)
            if id(tensor) in precise and converted.itemsize < 4:
                return tensor.to(converted.device, torch.float32)
            return converted

        return super()._apply(convert, recurse)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if is_being_exported():
            for name in self._wrapped_names:
                destination[prefix + name] = self._merged(name).cpu()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        """Take a plain weight as well. `state_dict` is torch's own copy, which is there to be edited."""
        errors = args[-1]
        for name in self._wrapped_names:
            key, raw = prefix + name, getattr(self, f"{name}_raw")
            plain = state_dict.pop(key, None)
            self._trackers[name] = Tracker()
            if plain is None or f"{key}_raw" in state_dict:
                pass
            elif plain.shape != raw.shape:
                errors.append(f"size mismatch for {key}: {plain.shape} in the checkpoint, {raw.shape} here.")
            elif plain.is_meta or not is_whole(plain):
                errors.append(f"{key} is sharded or empty. Load a plain checkpoint before sharding.")
            else:
                parts = split(plain.to(raw.dtype))
                state_dict.update(zip(keys(key), parts, strict=True))
            _complete_state(state_dict, key)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def _weight(self, name: str) -> Tensor:
        """Ŵ, differentiable in W and γ."""
        if torch.compiler.is_compiling():
            parts, sharded = parts_of(self, name), is_managed_by_fsdp(self)
            if self.training and not sharded and syncs(parts.raw):
                return multiply_out(parts, parts.u.clone())
            handle, raw = self._trackers[name].handle, parts.raw.detach()
            u = resolve_in_graph(handle, raw, *followed(self, name), self.training, sharded)
            return multiply_out(parts, u)
        parts = self._whole_parts(name)
        if in_func_transform() or parts.raw.is_meta:  # No value can be read.
            return multiply_out(parts, parts.u)
        return read_only(multiply_out(parts, self._resolve(name, parts).u))

    def _merged(self, name: str) -> Tensor:
        return merged(self._whole_parts(name), followed(self, name).frobenius)

    def _whole_parts(self, name: str) -> Parts:
        parts = parts_of(self, name)
        if not is_whole(parts.raw):
            raise RuntimeError(
                f"σReparam cannot compute {name!r} while it is sharded. FSDP gathers it during the layer's "
                f"forward; elsewhere, read {name}_raw, or pass a full state dict to merge_reparam. "
                "For tensor parallelism, exclude the layer from sigma_reparam."
            )
        return parts

    def _resolve(self, name: str, parts: Parts) -> Singular:
        return self._trackers[name].resolve(
            parts.raw, followed(self, name), training=self.training, sharded=is_managed_by_fsdp(self)
        )


def _complete(layer: nn.Module, name: str) -> None:
    raw, u, size, leaders = (getattr(layer, f"{name}_{field}", None) for field in _COMPLETED)
    if raw is not None and u is not None:
        for field, value in completed(raw, u, size, leaders).items():
            layer.register_buffer(f"{name}_{field}", value)


def _complete_state(state: dict[str, Any], name: str) -> None:
    raw, u, size, leaders = (state.get(f"{name}_{field}") for field in _COMPLETED)
    if raw is not None and u is not None:
        found = completed(raw, u, size, leaders)
        state.update({f"{name}_{field}": value for field, value in found.items() if value is not None})


def _own_small_parts(layer: nn.Module, name: str) -> list[Tensor]:
    """All but W. FSDP1 takes γ out of the layer, and then casts it itself."""
    found = [layer._parameters.get(key, layer._buffers.get(key)) for key in all_keys(name)[1:]]
    return [part for part in found if part is not None and part.is_leaf]


def _is_ordinary(layer: nn.Module, x: Tensor) -> bool:
    """Whether the lean autograd function may stand in for the layer's own forward."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or in_func_transform():
        return False
    dense = type(x) is Tensor and not x.is_nested and x.layout == torch.strided and not x.is_meta
    return dense and x.numel() > 0 and isinstance(layer, Wrapped)  # A bound forward can outlive the merge.


def _product(layer: Any, x: Tensor, *, transposed: bool) -> Tensor:
    parts = layer._whole_parts("weight")
    return scaled_linear(x, layer.bias, parts, layer._resolve("weight", parts), transposed=transposed)


def _linear_forward(self: Any, input: Tensor) -> Tensor:
    if _is_ordinary(self, input):
        return _product(self, input, transposed=False)
    return nn.Linear.forward(self, input)


def _conv1d_forward(self: Any, x: Tensor) -> Tensor:
    if _is_ordinary(self, x):
        return _product(self, x, transposed=True)
    return nn.functional.linear(x, self.weight.T, self.bias)


def is_conv1d(cls: type) -> bool:
    """Whether this is Hugging Face's Conv1D, a linear layer stored as [in, out], without importing it."""
    return cls.__name__ == "Conv1D" and cls.__module__.startswith("transformers.")


def _computed(name: str) -> property:
    return property(lambda self: self._weight(name))


@functools.cache
def _wrapped_class(plain: Any, names: tuple[str, ...]) -> type[Wrapped]:
    members: dict[str, Any] = {name: _computed(name) for name in names}
    members.update(_plain_class=plain, _wrapped_names=names, __module__=__name__)
    if plain.forward is nn.Linear.forward:
        members["forward"] = _linear_forward
    elif is_conv1d(plain):
        members["forward"] = _conv1d_forward
    # The name is kept because Hugging Face and peft recognise layers by it.
    return type(plain.__name__, (Wrapped, plain), members)


def _blank(plain: Any, names: tuple[str, ...]) -> Wrapped:
    """What pickle and deepcopy fill in. Saved models name this function: it cannot move."""
    layer = object.__new__(_wrapped_class(plain, names))
    optimizer_hooks.follow(layer)
    return layer


def wrap_layer(layer: nn.Module, weights: dict[str, Parts]) -> None:
    """W stays the same Parameter, in the same place among the layer's parameters."""
    for name, parts in weights.items():
        raw, gamma, *buffers = keys(name)
        _rename(layer, name, raw)
        layer.register_parameter(gamma, nn.Parameter(parts.gamma, requires_grad=parts.raw.requires_grad))
        for key, buffer in zip(buffers, parts[2:], strict=True):
            layer.register_buffer(key, buffer)
        _complete(layer, name)
    vars(layer)["_trackers"] = {name: Tracker() for name in weights}
    plain: Any = type(layer)
    layer.__class__ = _wrapped_class(plain, tuple(weights))
    optimizer_hooks.follow(layer)


def unwrap_layer(layer: Wrapped, weights: dict[str, Tensor]) -> None:
    """Ŵ goes into a new Parameter, since W may be shared with a module that we were never shown."""
    optimizer_hooks.retire(layer)
    plain: nn.Module = layer
    plain.__class__ = layer._plain_class
    del layer._trackers
    for name, weight in weights.items():
        raw, *others = all_keys(name)
        trains = getattr(layer, raw).requires_grad
        _rename(layer, raw, name)
        setattr(layer, name, nn.Parameter(weight, requires_grad=trains))
        for key in others:
            delattr(layer, key)


def _rename(layer: nn.Module, old: str, new: str) -> None:
    renamed = {new if key == old else key: value for key, value in layer._parameters.items()}
    layer._parameters.clear()
    layer._parameters.update(renamed)
