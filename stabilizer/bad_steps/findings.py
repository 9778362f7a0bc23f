"""What is known of a streak's batch: each rank's experiment, the one that counts, and the saved batch."""

import math
import os
import uuid
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field, replace

import fsspec
import torch
from torch import nn

from ..capture import failure_reason
from ..detect import Streak, format_list
from ..distributed import (
    all_reduce_max,
    broadcast_first,
    call_needs_other_ranks,
    is_distributed,
    local_shard,
    rank,
)
from ..loggers.console import Warnings
from ..records import Finding
from .batches import Suspect, map_tensors
from .cause import Experiment, Result

_MAX_SAVED_BATCHES = 5  # in a run, with its resumes
_NAMED_ROWS = 16
# One rank with bad data explains the step, while it fails to repeat only if it does so on all.
_PRECEDENCE = {"not_reproducible": 1, None: 2, "weights": 3, "data": 4}


@dataclass
class _Case:
    """A suspect step of this rank, and what running it again has shown."""

    suspect: Suspect
    batch_count: int
    result: Result | None = None
    worst_batch: int = 0
    rows: list[int] = field(default_factory=list)


class Investigator:
    """Runs suspect steps again: at once if a rank can do so alone, and else together at a sample."""

    def __init__(
        self,
        model: nn.Module,
        autocast: Callable[[], AbstractContextManager[object]],
        warnings: Warnings,
        *,
        folder: str | None,
        can_replay: bool,
    ) -> None:
        self.saved = 0  # batches
        self._model, self._autocast, self._warnings = model, autocast, warnings
        self._folder, self._can_replay = folder, can_replay
        self._is_sharded = call_needs_other_ranks(model)
        self._cases: list[_Case] = []  # since the last sample

    def add(self, suspect: Suspect) -> None:
        self._cases.append(case := _Case(suspect, len(suspect.batches)))
        if self._has_loss_fn(suspect) and not self._is_sharded:
            self._run(case)
        if self._folder is None or self.saved + len(self._cases) > _MAX_SAVED_BATCHES:
            case.suspect = suspect if self._is_sharded else replace(suspect, batches=[], typical=[])

    def finding(self, streak: Streak, *, step: int, own_loss: float) -> Finding:
        """Return what the ranks know of a streak, as of ``step``. ``own_loss`` is this rank's highest."""
        case = next(
            (one for one in self._cases if streak.first <= one.suspect.reading.step <= streak.last), None
        )
        if self._is_sharded and self._can_replay:
            self._run_on_all_ranks(case, updates=step - streak.first + 1 - streak.skipped)
        cause, evidence = case.result if case and case.result else (None, "")
        precedence = _PRECEDENCE[cause] if evidence else 0
        (top,) = all_reduce_max([precedence])
        loss = -math.inf if precedence < top else math.inf if math.isnan(own_loss) else own_loss
        highest, lowest = all_reduce_max([loss, -math.inf if math.isnan(own_loss) else -own_loss])
        is_chosen = precedence == top and loss == highest
        own = None
        if broadcast_first(rank() if is_chosen else None) == rank():
            stands_out = cause == "data" or (cause != "weights" and streak.stands_out(highest, -lowest))
            path = self._save(case.suspect) if case and cause != "weights" else ""
            own = Finding(cause, evidence, _place(case, names_rank=stands_out and is_distributed()), path)
        finding = broadcast_first(own) or Finding()
        self.saved += bool(finding.path)
        return finding

    def forget(self, before_step: float) -> None:
        """Drop the cases from before a step, whose streaks have been reported or were none to other ranks."""
        self._cases = [case for case in self._cases if case.suspect.reading.step >= before_step]

    def _has_loss_fn(self, suspect: Suspect) -> bool:
        return self._can_replay and bool(suspect.typical) and all(one.loss_fn for one in suspect.batches)

    def _run(self, case: _Case) -> None:
        experiment = Experiment(self._model, case.suspect, self._autocast, is_sharded=self._is_sharded)
        try:
            case.result = experiment.cause()
        except Exception as error:
            case.result = None, f"the batch could not be run again, as {failure_reason(error)}"
        if case.result is not None and case.result[0] == "data":
            with suppress(Exception):  # The loss function may need a whole batch.
                case.worst_batch, case.rows = experiment.rows()

    def _run_on_all_ranks(self, case: _Case | None, *, updates: int) -> None:
        """Run the experiment if every rank has the same step, with as many batches."""
        own = [-1.0] * 3
        if case is not None and self._has_loss_fn(case.suspect):
            own = [case.suspect.reading.step, len(case.suspect.batches), len(case.suspect.typical)]
        pooled = all_reduce_max([*own, *(-x for x in own)])
        if case is not None and own[1] > 0 and pooled[:3] == [-x for x in pooled[3:]]:
            case.suspect.updates_since = updates
            self._run(case)

    def _save(self, suspect: Suspect) -> str:
        """Write a step's batches to the user's folder, and return the path, or "" if they are not kept."""
        if self._folder is None or self.saved >= _MAX_SAVED_BATCHES or not suspect.batches:
            return ""
        name = f"bad-batch-step={suspect.reading.step}-rank={rank()}-{uuid.uuid4().hex[:8]}.pt"
        path = os.path.join(self._folder, name)
        with self._warnings.guard("save a bad batch"):
            batches = [map_tensors(lambda x: local_shard(x).cpu(), one.batch) for one in suspect.batches]
            batches = [dict(one) if isinstance(one, Mapping) else one for one in batches]  # for weights_only
            storage, place = fsspec.core.url_to_fs(path)
            storage.makedirs(os.path.dirname(place), exist_ok=True)
            try:
                with storage.open(place, "wb") as file:
                    torch.save(batches, file)
            except Exception:
                storage.rm(place)
                raise
            return path
        return ""


def _place(case: _Case | None, *, names_rank: bool) -> str:
    """Say where the fault lies, as in "It is on rank 3, in row 7 of the step's batch 2"."""
    parts, inside = [f"on rank {rank()}"] if names_rank else [], []
    if case is not None and case.result is not None and case.result[0] == "data":
        if case.rows:
            inside.append(
                f"row{'s' * (len(case.rows) > 1)} {format_list(list(map(str, case.rows)), _NAMED_ROWS)}"
            )
        if case.batch_count > 1:
            inside.append(f"the step's batch {case.worst_batch}")
    if inside:
        parts.append(f"in {' of '.join(inside)}, counting from 0")
    return f"It is {', '.join(parts)}." if parts else ""
