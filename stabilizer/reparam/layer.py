"""A wrapped layer: the user's own module, with its class swapped for a subclass that computes the weight.

`torch.nn.utils.parametrize` does the same, but its modules cannot be pickled and its copies share a class.
"""

import functools
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from stabilizer.reparam import stepping
from stabilizer.reparam.linear import scaled_linear
from stabilizer.reparam.power import syncs
from stabilizer.reparam.readonly import ReadOnlyWeight, refuse_write
from stabilizer.reparam.state import Parts, is_managed_by_fsdp, is_whole, keys, multiply_out, parts_of, split
from stabilizer.reparam.tracker import Singular, Tracker, resolve_in_graph


class Wrapped(nn.Module):
    """Mixed in before the layer's own class. Reading `layer.weight` gives Ŵ, so any forward works."""

    _plain_class: ClassVar[type[nn.Module]]
    _wrapped_names: ClassVar[tuple[str, ...]]
    _trackers: dict[str, Tracker]

    def _get_name(self) -> str:
        return f"SigmaReparam{self._plain_class.__name__}"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _blank, (self._plain_class, self._wrapped_names), self.__getstate__()

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._wrapped_names:
            refuse_write()
        super().__setattr__(name, value)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        # `state_dict` is torch's own copy, which is there to be edited.
        for name in self._wrapped_names:
            plain = state_dict.pop(prefix + name, None)
            if plain is not None and f"{prefix}{name}_raw" not in state_dict:
                state_dict.update(zip(keys(prefix + name), self._split_loaded(name, plain), strict=True))
            self._trackers[name] = Tracker()
        super()._load_from_state_dict(state_dict, prefix, *args)

    def _split_loaded(self, name: str, plain: Tensor) -> Parts:
        own = parts_of(self, name)
        if not is_whole(plain) or plain.is_meta or plain.shape != own.raw.shape:
            return own._replace(raw=plain)  # torch names the mismatch.
        return split(plain)

    def _weight(self, name: str) -> Tensor:
        parts = parts_of(self, name)
        tracker, sharded = self._trackers[name], is_managed_by_fsdp(self)
        if torch.compiler.is_compiling():
            if self.training and not sharded and syncs(parts.raw):
                return multiply_out(parts, parts.u.clone())
            raw = parts.raw.detach()
            u = resolve_in_graph(tracker.handle, raw, parts.u, parts.sigma, self.training, sharded)
            return multiply_out(parts, u)
        if torch._C._are_functorch_transforms_active():  # Values cannot be read under vmap.
            return multiply_out(parts, parts.u)
        u = self._resolve(name, parts).u
        return multiply_out(parts, u).as_subclass(ReadOnlyWeight)

    def _resolve(self, name: str, parts: Parts) -> Singular:
        if not is_whole(parts.raw):
            raise RuntimeError(
                f"σReparam cannot compute {name!r} while it is sharded. FSDP gathers it during the layer's "
                f"forward; elsewhere, read {name}_raw, or pass a full state dict to merge_reparam. "
                "For tensor parallelism, exclude the layer from sigma_reparam."
            )
        return self._trackers[name].resolve(
            parts.raw, parts.u, parts.sigma, training=self.training, sharded=is_managed_by_fsdp(self)
        )

    def _product(self, x: Tensor, *, transposed: bool) -> Tensor | None:
        """The output of a plain linear layer, or None where only the layer's own forward will do."""
        if torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active():
            return None
        if type(x) is not Tensor or x.is_nested or x.layout != torch.strided or x.numel() == 0:
            return None
        parts = parts_of(self, "weight")
        bias: Any = self.bias
        return scaled_linear(x, bias, parts, self._resolve("weight", parts), transposed=transposed)


def _linear_forward(self: Wrapped, input: Tensor) -> Tensor:
    y = self._product(input, transposed=False)
    return self._plain_class.forward(self, input) if y is None else y


def _conv1d_forward(self: Wrapped, x: Tensor) -> Tensor:
    y = self._product(x, transposed=True)
    return self._plain_class.forward(self, x) if y is None else y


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
    stepping.follow(layer)
    return layer


def wrap_layer(layer: nn.Module, weights: dict[str, Parts]) -> None:
    """W stays the same Parameter, in the same place among the layer's parameters."""
    for name, parts in weights.items():
        raw, gamma, *buffers = keys(name)
        _rename(layer, name, raw)
        layer.register_parameter(gamma, nn.Parameter(parts.gamma, requires_grad=parts.raw.requires_grad))
        for key, buffer in zip(buffers, parts[2:], strict=True):
            layer.register_buffer(key, buffer)
    vars(layer)["_trackers"] = {name: Tracker() for name in weights}
    plain: Any = type(layer)
    layer.__class__ = _wrapped_class(plain, tuple(weights))
    stepping.follow(layer)


def unwrap_layer(layer: Wrapped, weights: dict[str, Tensor]) -> None:
    """Ŵ goes into a new Parameter, since W may be shared with a module that we were never shown."""
    stepping.retire(layer)
    plain: nn.Module = layer
    plain.__class__ = layer._plain_class
    del layer._trackers
    for name, weight in weights.items():
        raw, *others = keys(name)
        trains = getattr(layer, raw).requires_grad
        _rename(layer, raw, name)
        setattr(layer, name, nn.Parameter(weight, requires_grad=trains))
        for key in others:
            delattr(layer, key)


def _rename(layer: nn.Module, old: str, new: str) -> None:
    renamed = {new if key == old else key: value for key, value in layer._parameters.items()}
    layer._parameters.clear()
    layer._parameters.update(renamed)
