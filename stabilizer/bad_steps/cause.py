"""Find a bad step's cause by experiment: run its batch again, and a typical one, on the weights as they are.

The data is at fault if only the suspect batch is out of line again, and the weights if both are. If neither
is, the step does not repeat. Whatever lies between those, or has another explanation, gets no cause.
"""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from ..capture import replaying_step
from ..detect import format_number
from ..distributed import is_dtensor, world_size
from ..gradients import norms
from .batches import HeldBatch, Suspect, map_tensors, tensors_of

_MAX_ROWS = 256  # each of which takes a forward pass
_LEAST_RISE = 0.1  # of the usual loss. With less, this rank's batch is not why the step was bad.
_REPEATED_SHARE = 0.25  # of the step's rise, which the replay must show again
_VANISHED_SHARE = 0.2  # and within which nothing is left of it
_DATA_SHARE, _WEIGHTS_SHARE = 0.35, 0.5  # of the suspect batch's rise, that the typical one has too
_GRADIENT_FACTOR = 3  # between two gradient norms, for one to be clearly larger
_HEALING_STEPS = 2  # after more, other weights may be why a step does not repeat

Result = tuple[str | None, str]
"""A cause, and the evidence for it or for why there is none."""


class Experiment:
    """Runs one suspect step again. A sharded model runs no backward pass, and every rank must take part."""

    def __init__(
        self,
        model: nn.Module,
        suspect: Suspect,
        autocast: Callable[[], AbstractContextManager[object]],
        *,
        is_sharded: bool,
    ) -> None:
        self._model, self._suspect, self._autocast, self._is_sharded = model, suspect, autocast, is_sharded
        assert suspect.typical_reading is not None
        self._earlier = suspect.typical_reading
        self._by_gradient = False  # or by the loss
        self._again: list[float] = []  # for each of the suspect step's batches
        self._typical: list[float] = []

    def cause(self) -> Result | None:
        """Return None if this rank's batch has nothing to do with the step's being bad."""
        reading, usual = self._suspect.reading, self._suspect.usual_loss
        self._measure_both()  # first, since other ranks may be waiting
        own, earlier = (
            {id_ for one in step for id_ in one.uncopied_parts()}
            for step in (self._suspect.batches, self._suspect.typical)
        )
        if not own.isdisjoint(earlier):
            return None, "the loop uses one object for several batches, so none could be kept"
        loss = _mean(self._again)
        if self._again == self._typical and math.isfinite(loss):
            return None, "the loss function gives the same for any batch"
        if reading.non_finite and not math.isfinite(loss):
            return self._cause_of_nan()
        if reading.non_finite or (reading.high_norm and not reading.high_loss):
            if self._is_sharded:
                return None, "a sharded model's gradient is not computed again"
            self._by_gradient = True
            self._measure_both()
            if not all(map(math.isfinite, self._again + self._typical)) or reading.non_finite:
                return self._cause_of_nan()
            # The loop's loss may be a multiple of the function's, and its gradient with it.
            return self._cause_of_norm(abs(reading.norm * loss / (reading.backward_loss or math.nan)))
        if usual is None or not reading.loss - usual > _LEAST_RISE * abs(usual):
            # A loop may report the loss of only one of a step's batches.
            typical = _mean(self._typical)
            is_higher = (
                reading.high_loss and world_size() == 1 and loss - typical > _REPEATED_SHARE * abs(typical)
            )
            return ("data", self._evidence(loss, typical)) if is_higher else None
        return self._cause_of_loss(usual)

    def rows(self) -> tuple[int, list[int]]:
        """Return which of the step's batches was worst, and its rows at fault. Ask if the data is."""
        number = max(range(len(self._again)), key=lambda i: _nan_first(self._again[i]))
        held = self._suspect.batches[number]
        count = _row_count(held.batch)
        if self._is_sharded or not 1 < count <= _MAX_ROWS:
            return number, []
        values = self._measure([(held, _rows(held.batch, [row], count)) for row in range(count)])
        if not math.isfinite(self._again[number]):
            # A row whose labels are all masked has no loss by itself, but has one beside a good row.
            good = [row for row, value in enumerate(values) if math.isfinite(value)][:1]
            rows = [row for row, value in enumerate(values) if not math.isfinite(value)]
            paired = self._measure([(held, _rows(held.batch, [row, *good], count)) for row in rows])
            return number, [row for row, value in zip(rows, paired, strict=True) if not math.isfinite(value)]
        usual = 0 if self._by_gradient else _mean(self._typical)
        rises = {row: value - usual for row, value in enumerate(values) if math.isfinite(value)}
        return number, [row for row, rise in rises.items() if rise >= max(rises.values()) / 2 > 0]

    def _cause_of_nan(self) -> Result:
        name = "gradient" if self._by_gradient else "loss"
        if not any(map(math.isfinite, self._typical)):
            return "weights", f"on the same weights, an earlier batch's {name} is not finite either"
        if not all(map(math.isfinite, self._typical)):
            return None, f"some of the earlier batches have no finite {name} either"
        if not all(map(math.isfinite, self._again)):
            return "data", f"in a replay, its {name} is again not finite, while an earlier batch's is fine"
        return self._if_comparable(f"run again, its {name} is finite")

    def _cause_of_norm(self, norm: float) -> Result:
        """Each batch's gradient is larger than the mean of many, by up to the root of their number."""
        again, typical = max(self._again), max(self._typical)
        evidence = self._evidence(again, typical)
        if again > _GRADIENT_FACTOR * typical:
            return "data", evidence
        was_small = not _GRADIENT_FACTOR * self._earlier.norm > self._suspect.reading.norm
        if was_small and typical / math.sqrt(len(self._typical) * world_size()) > norm / 2:
            return "weights", evidence
        return self._if_comparable(evidence) if _GRADIENT_FACTOR * again < norm else (None, evidence)

    def _cause_of_loss(self, usual: float) -> Result:
        again, typical = _mean(self._again), _mean(self._typical)
        rise, own, shared = self._suspect.reading.loss - usual, again - usual, typical - usual
        evidence = self._evidence(again, typical)
        if not math.isfinite(typical):  # The step itself may have done that.
            return None, evidence
        if not own < _REPEATED_SHARE * rise:
            if not shared > _DATA_SHARE * own and not shared < -rise:
                return "data", evidence
            # The earlier batch may always have been hard, as where the data alternates between sources.
            has_risen = shared >= _WEIGHTS_SHARE * own and typical - self._earlier.loss >= _DATA_SHARE * own
            return "weights" if has_risen else None, evidence
        # A loop may report only its last batch's loss.
        has_vanished = max(abs(own), abs(shared), self._again[-1] - usual) < _VANISHED_SHARE * rise
        return self._if_comparable(evidence) if has_vanished else (None, evidence)

    def _if_comparable(self, evidence: str) -> Result:
        """Say that the step does not repeat, unless a change of the weights could explain that."""
        suspect = self._suspect
        if suspect.reading.skipped and suspect.updates_since <= _HEALING_STEPS:
            return "not_reproducible", evidence
        return None, f"{evidence}, but the weights have changed since"

    def _evidence(self, again: float, typical: float) -> str:
        name = "gradient norm" if self._by_gradient else "loss"
        own, other = format_number(again), format_number(typical)
        return f"run again, its {name} is {own}, and an earlier batch's is {other}"

    def _measure_both(self) -> None:
        batches = self._suspect.batches
        values = self._measure([(held, held.batch) for held in (*batches, *self._suspect.typical)])
        self._again, self._typical = values[: len(batches)], values[len(batches) :]

    def _measure(self, batches: list[tuple[HeldBatch, Any]]) -> list[float]:
        values = []
        for held, batch in batches:
            assert held.loss_fn is not None
            with replaying_step(self._model, held.loss_fn, gradients=self._by_gradient):
                held.rewind_random()
                with self._autocast():
                    loss = _as_loss(held.loss_fn(map_tensors(Tensor.clone, batch)))
                values.append(float(self._gradient_norm(loss) if self._by_gradient else loss))
        return values

    def _gradient_norm(self, loss: Tensor) -> Tensor:
        weights = [weight for weight in self._model.parameters() if weight.requires_grad]
        gradients = torch.autograd.grad(loss, weights, allow_unused=True)
        return torch.linalg.vector_norm(norms([one for one in gradients if one is not None], loss.device))


def _as_loss(result: Any) -> Tensor:
    loss = result.get("loss") if isinstance(result, Mapping) else result
    if not isinstance(loss, Tensor):
        raise TypeError(f"the loss function returned {type(loss).__name__}, and not a tensor")
    whole: Any = loss
    return (whole.full_tensor() if is_dtensor(loss) else loss).float().mean()


def _mean(values: list[float]) -> float:
    return sum(values) / len(values)  # `fmean` raises for infinities of both signs


def _nan_first(value: float) -> float:
    return math.inf if math.isnan(value) else value


def _row_count(batch: Any) -> int:
    """Return the length that most of a batch's tensors have along their first axis."""
    lengths = Counter(len(tensor) for tensor in tensors_of(batch) if tensor.ndim)
    return max(lengths, key=lengths.__getitem__, default=0)


def _rows(batch: Any, rows: list[int], count: int) -> Any:
    return map_tensors(lambda x: x[rows] if x.ndim and len(x) == count else x, batch)
