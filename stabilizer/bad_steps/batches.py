"""Hold each step's batches until its loss is known, and then keep only a typical step's and a suspect one's.

A GPU's loss is copied to the host in the background, and looked at once it is there, so nothing waits.
"""

import math
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from numbers import Number
from typing import Any, NamedTuple

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor

from .._torch import tree_leaves, version
from ..capture import save_random_state
from ..detect import SpikeFinder
from ..records import StepReading

LossFn = Callable[[Any], Any]

_MAX_HELD_STEPS = 3  # The host is seldom further ahead of its device.
_TYPICAL_EVERY = 20  # steps, after which the typical batch is replaced
_COPIED_OR_CONSTANT = (Tensor, str, bytes, Number, type(None))


class BoundBatch(NamedTuple):
    """A batch with its own loss function, as a trainer has, whose step may need the batch's number."""

    batch: Any
    loss_fn: LossFn | None


def map_tensors(function: Callable[[Tensor], Any], batch: Any) -> Any:
    """Return a batch in containers of its own, such as dicts, tuples and dataclasses."""
    return apply_to_collection(batch, Tensor, function, allow_frozen=True)


def tensors_of(batch: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_tensors(lambda tensor: found.append(tensor) or tensor, batch)  # type: ignore[func-returns-value]
    return found


class HeldBatch:
    """A batch as it was given, with the random state from before its forward pass."""

    def __init__(self, batch: Any, loss_fn: LossFn | None) -> None:
        self._versions: list[tuple[Tensor, int | None]] = []
        self.batch, self.loss_fn = map_tensors(self._note, batch), loss_fn
        self._rewind_host = save_random_state()
        devices = {tensor.device for tensor, _ in self._versions if tensor.is_cuda}
        devices |= (
            {torch.device("cuda", torch.cuda.current_device())} if torch.cuda.is_initialized() else set()
        )
        self._device_states = {device: torch.cuda.get_rng_state(device) for device in devices}

    @property
    def size(self) -> int:
        """In bytes."""
        return sum(tensor.numel() * tensor.element_size() for tensor, _ in self._versions)

    @property
    def is_intact(self) -> bool:
        """False once the loop has written to it, as to a buffer that it fills with each batch."""
        return all(version(tensor) == before for tensor, before in self._versions)

    def uncopied_parts(self) -> set[int]:
        """Return the ids of the objects in it that can change and are not copied, such as NumPy's arrays."""
        parts = [part for part in tree_leaves(self.batch) if not isinstance(part, _COPIED_OR_CONSTANT)]
        return {id(part if getattr(part, "base", None) is None else part.base) for part in parts}

    def detach_from_loop(self) -> None:
        """Take a copy, which no loader can reuse and which keeps no larger tensor alive."""
        self._versions, batch = [], self.batch
        self.batch = map_tensors(lambda tensor: self._note(tensor.detach().clone()), batch)

    def rewind_random(self) -> None:
        self._rewind_host()
        for device, state in self._device_states.items():
            torch.cuda.set_rng_state(state, device)

    def _note(self, tensor: Tensor) -> Tensor:
        self._versions.append((tensor, version(tensor)))
        return tensor


@dataclass
class Suspect:
    """The first step of a streak, on this rank."""

    reading: StepReading
    usual_loss: float | None
    batches: list[HeldBatch]
    typical: list[HeldBatch]  # those of an earlier step
    typical_reading: StepReading | None
    updates_since: int = 0  # steps that may have changed the weights since its forward pass, its own included


@dataclass
class _HeldStep:
    step: int
    values: Tensor | list[float]  # the fields of its reading that follow the step
    batches: list[HeldBatch] = field(default_factory=list)
    arrival: Any = None  # the event that follows their copy to the host


class BatchKeeper:
    """Judges this rank's own steps, as soon as that needs no wait. ``max_bytes`` is for one step."""

    def __init__(self, max_bytes: int) -> None:
        self.is_used = False  # whether it has been given a batch
        self._max_bytes, self._finder = max_bytes, SpikeFinder()
        self._batches: list[HeldBatch] | None = []  # of this step; None once they are too large
        self._pending: deque[_HeldStep] = deque()
        self._typical: list[HeldBatch] = []
        self._typical_reading: StepReading | None = None
        self._typical_age = math.inf
        self._has_suspect = False  # for the present streak

    def hold(self, batch: Any, loss_fn: LossFn | None) -> None:
        """Take one of a step's batches, before its forward pass."""
        self.is_used, batches, self._batches = True, self._batches, None
        if batches is not None:
            batches.append(HeldBatch(batch, loss_fn))
            self._batches = batches if sum(one.size for one in batches) <= self._max_bytes else None

    def abandon_step(self) -> None:
        self._batches = []

    def end_step(self, step: int, loss: Tensor | float, decision: Tensor | None) -> None:
        held, self._batches = _HeldStep(step, [], self._batches or []), []
        if isinstance(loss, Tensor) or decision is not None:
            device = decision.device if decision is not None else torch.as_tensor(loss).device
            own = (
                loss.to(device).view(1) if isinstance(loss, Tensor) else torch.full((1,), loss, device=device)
            )
            held.values = own if decision is None else torch.cat([own, decision])
            if not held.values.is_cpu:
                with suppress(RuntimeError):  # On a device without events, they are read at the next sample.
                    copy, event = held.values.to("cpu", non_blocking=True), torch.Event(device)
                    event.record(torch.accelerator.current_stream(device))
                    held.values, held.arrival = copy, event
        else:
            held.values = [loss]
        self._pending.append(held)
        if len(self._pending) > _MAX_HELD_STEPS:
            self._pending[-_MAX_HELD_STEPS - 1].batches = []

    def suspects(self, *, wait: bool) -> Iterator[Suspect]:
        """Judge the steps whose values have arrived or, with ``wait``, all. Yield each streak's first."""
        while self._pending and (values := self._arrived(self._pending[0], wait=wait)) is not None:
            held = self._pending.popleft()
            reading = StepReading.of(held.step, values)
            is_typical = self._finder.is_typical(reading.loss)
            ended = self._finder.add(reading)
            self._typical_age = math.inf if ended and ended.is_lasting else self._typical_age + 1
            streak, is_intact = (
                self._finder.streak,
                held.batches and all(one.is_intact for one in held.batches),
            )
            if streak is None:
                self._has_suspect = False
                if is_typical and is_intact and self._typical_age >= _TYPICAL_EVERY:
                    self._typical, self._typical_age = _detached(held.batches), 0
                    self._typical_reading = reading
            elif streak.is_clear and is_intact and not self._has_suspect:
                self._has_suspect, updates = True, len(self._pending) + (not reading.skipped)
                yield Suspect(
                    reading,
                    streak.usual_loss,
                    _detached(held.batches),
                    self._typical,
                    self._typical_reading,
                    updates,
                )

    def restart(self) -> None:
        """Take the next steps as the usual ones. The typical batch stays until one of those replaces it."""
        self._finder.restart()
        self._pending.clear()
        self._has_suspect, self._typical_age = False, math.inf

    def release(self) -> None:
        """Drop every batch."""
        self._pending.clear()
        self._batches, self._typical, self._typical_age = [], [], math.inf

    def state_dict(self) -> dict[str, Any]:
        """The batches are the user's data, and go into no checkpoint."""
        return self._finder.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._finder.load_state_dict(state)

    @staticmethod
    def _arrived(held: _HeldStep, *, wait: bool) -> list[float] | None:
        if isinstance(held.values, list):
            return held.values
        if held.arrival is not None and not held.arrival.query():
            if not wait:
                return None
            held.arrival.synchronize()
        return held.values.tolist() if wait or held.values.is_cpu else None


def _detached(batches: list[HeldBatch]) -> list[HeldBatch]:
    for batch in batches:
        batch.detach_from_loop()
    return batches
