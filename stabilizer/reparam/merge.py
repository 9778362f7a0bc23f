"""`merge_reparam`: multiply γ/σ into W, and give back plain layers or a plain state dict."""

from collections.abc import Mapping
from typing import Any, TypeVar, overload

from torch import nn

from stabilizer._torch import is_managed_by_fsdp
from stabilizer.reparam.export import unguard_export
from stabilizer.reparam.layer import Wrapped, unwrap_layer
from stabilizer.reparam.state import merged, merged_state, parts_of

Model = TypeVar("Model", bound=nn.Module)


@overload
def merge_reparam(model: Model) -> Model: ...
@overload
def merge_reparam(model: Mapping[str, Any]) -> dict[str, Any]: ...
def merge_reparam(model: nn.Module | Mapping[str, Any]) -> nn.Module | dict[str, Any]:
    """Undo `sigma_reparam` and keep the outputs. The result needs nothing from this library.

    A model is changed in place, back to its own classes and keys. A state dict is left as it is, and a new
    one with the plain keys is returned; so is a checkpoint that holds state dicts, such as Lightning's.
    """
    if isinstance(model, Mapping):
        return merged_state(model)
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"merge_reparam takes a model or a state dict, not {type(model).__name__}. "
            "For a file, pass torch.load(path)."
        )
    layers = [layer for layer in model.modules() if isinstance(layer, Wrapped)]
    if any(is_managed_by_fsdp(layer) for layer in layers):
        raise ValueError(
            "merge_reparam cannot change a model that FSDP has sharded. Gather its full state dict, and pass "
            "that to merge_reparam."
        )
    # Layer by layer, so that there is never a second copy of the whole model.
    for layer in layers:
        unwrap_layer(layer, {name: merged(parts_of(layer, name)) for name in layer._wrapped_names})
    unguard_export(model)
    return model
