"""Whether a model's weights are free of NaN and infinity. Each rank looks at its own shards."""

import torch
from torch import Tensor, nn

from ..distributed import own_values, reshard
from ..gradients import norms
from ..module_names import all_names

_STATISTICS = ("running_mean", "running_var")


class FiniteCheck:
    """Checks the parameters, and the running statistics of batch norms, which only an evaluation would read.

    A frozen weight may hold infinity by design, as a mask does, so only NaN counts there. One without NaN is
    not read again, since the frozen weights may be most of a model and lie on another device.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._frozen_nan: dict[str, bool] = {}

    def tensors(self, *, buffers: bool) -> dict[str, Tensor]:
        """The tensors to check, by name. It waits for the device only when it meets a new frozen weight."""
        reshard(self._model)
        names, found = all_names(self._model)[0], {}
        for module in self._model.modules():
            own: list[tuple[str, Tensor]] = list(module.named_parameters(recurse=False))
            if buffers:
                own += [(name, x) for name, x in module.named_buffers(recurse=False) if name in _STATISTICS]
            for name, tensor in own:
                full_name = f"{names[id(module)]}.{name}".lstrip(".")
                values, is_frozen = (
                    _checkable_values(tensor),
                    not tensor.requires_grad and name not in _STATISTICS,
                )
                if values is not None and (not is_frozen or self._has_nan(full_name, values)):
                    found[full_name] = values
        return found

    def _has_nan(self, name: str, values: Tensor) -> bool:
        if self._frozen_nan.get(name, True):
            self._frozen_nan[name] = bool(values.amax().isnan())
        return self._frozen_nan[name]


def total_norm(tensors: dict[str, Tensor]) -> Tensor:
    """One number on the device, in a few launches. If it is finite, so are all the tensors."""
    values = list(tensors.values())
    return torch.linalg.vector_norm(norms(values, values[0].device))


def non_finite_names(tensors: dict[str, Tensor]) -> list[str]:
    """The exact answer, for when `total_norm` is not finite: it may just have overflowed."""
    return [name for name, values in tensors.items() if not values.isfinite().all()]


def _checkable_values(tensor: Tensor) -> Tensor | None:
    """This rank's part, if that is an ordinary tensor of floats."""
    if nn.parameter.is_lazy(tensor):
        return None
    values = own_values(tensor)
    is_plain = type(values) in (Tensor, nn.Parameter) and values.layout == torch.strided
    has_floats = values.is_floating_point() and values.dtype.itemsize > 1  # no norm takes float8
    return values.detach() if is_plain and has_floats and values.numel() and not values.is_meta else None
