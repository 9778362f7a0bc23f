"""A wrapped layer: the user's own module, with its class swapped for a subclass that computes the weight.

`torch.nn.utils.parametrize` does the same, but its modules cannot be pickled and its copies share a class.
"""

import functools
from collections.abc import Callable
from typing import Any, ClassVar, cast

import torch
from torch import Tensor, nn

from .._torch import in_func_transform
from ..distributed import is_managed_by_fsdp
from .devices import reading_syncs
from .export import is_being_exported
from .linear import scaled_linear
from .readonly import read_only, refuse_write
from .tracker import SingularPair, Tracker, resolve_in_graph
from .wrapped_weight import (
    WeightNorms,
    WrappedWeight,
    is_whole,
    read_from_layer,
    stored_keys,
    upgraded_buffers,
)
from .wrapper_hooks import register_layer, unregister_layer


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
            for key, buffer in upgraded_buffers(lambda key: getattr(self, key, None), name).items():
                self.register_buffer(key, buffer)

    def __prepare_scriptable__(self) -> None:
        raise RuntimeError("TorchScript cannot compile σReparam layers. Call merge_reparam(model) first.")

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._wrapped_names:
            refuse_write()
        super().__setattr__(name, value)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Let `.half()` and `.bfloat16()` cast W, but not the few numbers that need their precision."""
        state = [tensor for name in self._wrapped_names for tensor in _own_state_tensors(self, name)]
        precise = {id(one) for tensor in state for one in (tensor, tensor.grad)}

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
                destination[prefix + name] = self._merged_weight(name).cpu()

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
                state_dict.update(_without_none(WrappedWeight.start(plain.to(raw.dtype)).by_key(key)))
            state_dict.update(_without_none(upgraded_buffers(state_dict.get, key)))
        super()._load_from_state_dict(state_dict, prefix, *args)

    def _computed_weight(self, name: str) -> Tensor:
        """Return Ŵ, differentiable in W and γ."""
        if torch.compiler.is_compiling():
            return self._compiled_weight(name)
        weight = self._whole_weight(name)
        if in_func_transform() or weight.raw.is_meta:  # No value can be read.
            return weight.multiply_out(weight.state.vectors.u)
        return read_only(weight.multiply_out(self._singular_pair(name, weight).u))

    def _compiled_weight(self, name: str) -> Tensor:
        """Return Ŵ in a way that ``torch.compile`` can trace."""
        weight, sharded = read_from_layer(self, name), is_managed_by_fsdp(self)
        u, subspace = weight.state.vectors
        if self.training and not sharded and reading_syncs(weight.raw):
            return weight.multiply_out(u.clone())
        handle, raw, sigma = self._trackers[name].handle, weight.raw.detach(), weight.state.sigma
        u = resolve_in_graph(handle, raw, u, sigma, weight.frobenius, subspace, self.training, sharded)
        return weight.multiply_out(u)

    def _merged_weight(self, name: str) -> Tensor:
        """Return Ŵ as a plain tensor."""
        return self._whole_weight(name).merged()

    def _whole_weight(self, name: str) -> WrappedWeight:
        """Return the weight's tensors, or raise if W is sharded at the moment."""
        weight = read_from_layer(self, name)
        if not is_whole(weight.raw):
            raise RuntimeError(
                f"σReparam cannot compute {name!r} while it is sharded. FSDP gathers it during the layer's "
                f"forward; elsewhere, read {name}_raw, or pass a full state dict to merge_reparam. "
                "For tensor parallelism, exclude the layer from sigma_reparam."
            )
        return weight

    def _singular_pair(self, name: str, weight: WrappedWeight) -> SingularPair:
        """Return the top singular pair that a forward pass uses for this weight."""
        norms = WeightNorms(weight.state.sigma, cast(Tensor, weight.frobenius))
        return self._trackers[name].resolve(
            weight.raw, weight.state.vectors, norms, training=self.training, sharded=is_managed_by_fsdp(self)
        )


def _without_none(tensors: dict[str, Tensor | None]) -> dict[str, Tensor]:
    return {key: tensor for key, tensor in tensors.items() if tensor is not None}


def _own_state_tensors(layer: nn.Module, name: str) -> list[Tensor]:
    """List the weight's tensors but W. FSDP1 takes γ out of the layer, and then casts it itself."""
    found = [layer._parameters.get(key, layer._buffers.get(key)) for key in stored_keys(name)[1:]]
    return [tensor for tensor in found if tensor is not None and tensor.is_leaf]


def _can_use_scaled_linear(layer: nn.Module, x: Tensor) -> bool:
    """Return whether `scaled_linear` may stand in for the layer's own forward on this input."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or in_func_transform():
        return False
    dense = type(x) is Tensor and not x.is_nested and x.layout == torch.strided and not x.is_meta
    return dense and x.numel() > 0 and isinstance(layer, Wrapped)  # A bound forward can outlive the merge.


def _scaled_forward(layer: Any, x: Tensor, *, transposed: bool) -> Tensor:
    weight = layer._whole_weight("weight")
    return scaled_linear(x, layer.bias, weight, layer._singular_pair("weight", weight), transposed=transposed)


def _linear_forward(self: Any, input: Tensor) -> Tensor:
    if _can_use_scaled_linear(self, input):
        return _scaled_forward(self, input, transposed=False)
    return nn.Linear.forward(self, input)


def _conv1d_forward(self: Any, x: Tensor) -> Tensor:
    if _can_use_scaled_linear(self, x):
        return _scaled_forward(self, x, transposed=True)
    return nn.functional.linear(x, self.weight.T, self.bias)


def is_conv1d(cls: type) -> bool:
    """Return whether this is Hugging Face's Conv1D, a linear layer stored as [in, out]."""
    return cls.__name__ == "Conv1D" and cls.__module__.startswith("transformers.")


def _weight_property(name: str) -> property:
    return property(lambda self: self._computed_weight(name))


@functools.cache
def _wrapped_class(plain: Any, names: tuple[str, ...]) -> type[Wrapped]:
    """Create the subclass of ``plain`` that computes the weights with these names."""
    members: dict[str, Any] = {name: _weight_property(name) for name in names}
    members.update(_plain_class=plain, _wrapped_names=names, __module__=__name__)
    if plain.forward is nn.Linear.forward:
        members["forward"] = _linear_forward
    elif is_conv1d(plain):
        members["forward"] = _conv1d_forward
    # The name is kept because Hugging Face and peft recognise layers by it.
    return type(plain.__name__, (Wrapped, plain), members)


def _blank(plain: Any, names: tuple[str, ...]) -> Wrapped:
    """Create the empty layer that pickle and deepcopy fill in. Pickles name this function: it cannot move."""
    layer = object.__new__(_wrapped_class(plain, names))
    register_layer(layer)
    return layer


def wrap_layer(layer: nn.Module, weights: dict[str, WrappedWeight]) -> None:
    """Wrap these weights of the layer. W stays the same Parameter, in the same place among the parameters."""
    for name, weight in weights.items():
        (raw_key, _), (gamma_key, _), *buffers = weight.by_key(name).items()
        _rename_parameter(layer, name, raw_key)
        gamma = nn.Parameter(weight.state.gamma, requires_grad=weight.raw.requires_grad)
        layer.register_parameter(gamma_key, gamma)
        for key, buffer in buffers:
            layer.register_buffer(key, buffer)
    vars(layer)["_trackers"] = {name: Tracker() for name in weights}
    plain: Any = type(layer)
    layer.__class__ = _wrapped_class(plain, tuple(weights))
    register_layer(layer)


def unwrap_layer(layer: Wrapped, weights: dict[str, Tensor]) -> None:
    """Make the layer plain again, with these merged weights.

    Each goes into a new Parameter, since W may be shared with a module that we were never shown.
    """
    unregister_layer(layer)
    plain: nn.Module = layer
    plain.__class__ = layer._plain_class
    del layer._trackers
    for name, weight in weights.items():
        raw_key, *others = stored_keys(name)
        trains = getattr(layer, raw_key).requires_grad
        _rename_parameter(layer, raw_key, name)
        setattr(layer, name, nn.Parameter(weight, requires_grad=trains))
        for key in others:
            delattr(layer, key)


def _rename_parameter(layer: nn.Module, old: str, new: str) -> None:
    """Rename a parameter, and keep its place in the order."""
    renamed = {new if key == old else key: value for key, value in layer._parameters.items()}
    layer._parameters.clear()
    layer._parameters.update(renamed)
