"""A step's gradients as the backward pass leaves them: before any clipping, and without the loss scale."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor

from ._torch import foreach_norm, in_backward, live_instances, loss_scale, scalar_factor

AfterBackward = Callable[[Tensor | None], None]
"""Takes the loss from which the pass began, or None if that was no single number, as in a pipeline."""

_listeners: list[AfterBackward] = []


@contextmanager
def after_each_backward(listener: AfterBackward) -> Iterator[None]:
    """Call ``listener`` after each backward pass of the block, once DDP and FSDP have reduced the gradients.

    torch has no hook for that, and a loop may clip at any time after it. Blocks may end in any order.
    """
    if not _listeners and not hasattr(torch.autograd.backward, "stabilizer_original"):
        torch.autograd.backward = _listening(torch.autograd.backward)
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)
        if not _listeners:
            patched = torch.autograd.backward
            torch.autograd.backward = getattr(patched, "stabilizer_original", patched)


@cache
def _listening(original: Callable[..., None]) -> Any:
    @torch.compiler.disable
    def note_factor(tensors: Any) -> None:
        if not in_backward():  # which is about to free it
            LossScale.latest_factor = scalar_factor(tensors) if isinstance(tensors, Tensor) else None

    @torch.compiler.disable
    def notify(tensors: Any) -> None:
        if not in_backward():  # as under reentrant checkpointing
            loss = tensors if isinstance(tensors, Tensor) and tensors.numel() == 1 else None
            for listener in list(_listeners):
                listener(loss)

    @wraps(original)
    def backward(tensors: Any, *args: Any, **kwargs: Any) -> None:
        note_factor(tensors)
        original(tensors, *args, **kwargs)
        notify(tensors)

    patched = torch.compiler.disable(backward, recursive=False)
    vars(patched)["stabilizer_original"] = original
    return patched


class LossScale:
    """The run's ``GradScaler``. One that was not given is recognised by the factor on the loss."""

    latest_factor: Tensor | None = None  # on the loss of the latest backward pass

    def __init__(self, given: Any) -> None:
        self._scaler = getattr(given, "scaler", given)  # Lightning's precision plugin holds it
        self._has_searched = False

    def after_backward(self) -> None:
        """Look for the scaler, once, if the loss was multiplied by a tensor."""
        if self.value is None and self.latest_factor is not None and not self._has_searched:
            scalers, self._has_searched = live_instances(torch.amp.GradScaler), True
            self._scaler = next(
                (one for one in scalers if loss_scale(one) is self.latest_factor), self._scaler
            )

    @property
    def value(self) -> Tensor | None:
        """The scaler's own tensor, or None if no loss has been scaled."""
        return loss_scale(self._scaler)

    def remove(self, scaled: Tensor) -> Tensor:
        return scaled if self.value is None else scaled / self.value.to(scaled.device)


def norms(gradients: Sequence[Tensor], device: torch.device) -> Tensor:
    """Return the norm of each plain or sparse tensor [tensors], in float32 and in a few launches."""
    kinds: dict[tuple[torch.device, torch.dtype], dict[int, Tensor]] = defaultdict(dict)
    for place, gradient in enumerate(gradients):
        values = gradient.coalesce().values() if gradient.is_sparse else gradient
        values = torch.view_as_real(values) if values.is_complex() else values
        kinds[values.device, values.dtype][place] = values
    found: dict[int, Tensor] = {}
    for (own_device, dtype), tensors in kinds.items():
        own = foreach_norm(list(tensors.values()), 2, dtype=torch.promote_types(dtype, torch.float32))
        if own_device != device or dtype == torch.float64:
            own = torch.stack(own).to(device, torch.float32).unbind()
        found.update(zip(tensors, own, strict=True))
    return torch.stack([found[place] for place in sorted(found)]) if found else torch.zeros(0, device=device)
