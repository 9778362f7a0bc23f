"""The monitor's side of ``limit_updates``: whether it is on, its event, and its place in the saved state."""

import logging
import math

from torch import Tensor

from ..detect import UpdateScaleWatch
from ..distributed import Placement, is_first_rank, raise_on_all_ranks
from ..loggers.console import Warnings, log_message
from ..records import Event, Sample
from ..remedies.remedy import one_line
from ..remedies.training_state import State, TrainingState
from ..update_limit import UpdateLimiter

_UNSEEN_SAMPLES = 3  # At fewer, a GradScaler may be skipping steps.


class UpdateLimitOption:
    """Does nothing unless the option is set, a loaded state had it, or a remedy switches it on."""

    def __init__(
        self, setting: bool | float, training: TrainingState, placement: Placement, warnings: Warnings
    ) -> None:
        self._given, self._training, self._placement, self._warnings = setting, training, placement, warnings
        self._limiter = self._create(setting) if setting and setting != math.inf else None
        if not setting:  # An earlier monitor's remedy may have left one, and the learning rate as it was.
            self._limiter = UpdateLimiter.left_on(training.optimizers)
        self._is_refused = setting == math.inf
        self._watch = UpdateScaleWatch()
        self._unseen: int | None = 0  # samples whose weights moved without the limit; None once it has run

    @property
    def is_on(self) -> bool:
        return self._limiter is not None

    def start(self) -> None:
        if self._limiter is not None:
            self._limiter.start()
            if self._limiter.is_fine_tuning and is_first_rank():
                log_message(
                    "The weights are pretrained, so limit_updates searches for its bound.", logging.INFO
                )

    def switch_on(self, *, age: int | None, is_fine_tuning: bool, earlier_lrs: tuple[float, float]) -> bool:
        """Start it for a remedy, or start its bound again. Every rank must call it."""
        if self._limiter is None and not self._is_refused:
            try:
                limiter = self._create(True)
                with raise_on_all_ranks():
                    limiter.require_memory()
            except (ValueError, RuntimeError) as error:
                self._is_refused = True
                if is_first_rank():
                    log_message(f"The remedy does without limit_updates: {one_line(error)}", logging.INFO)
                return False
            self._limiter, limiter.stays_on = limiter, True
            limiter.join_run(is_fine_tuning=is_fine_tuning, earlier_lrs=earlier_lrs)
        if self._limiter is not None:
            self._limiter.set_age(age)
            self._limiter.attach()
        return self.is_on

    def tighten(self) -> bool:
        return self._limiter is not None and self._limiter.tighten()

    def attach(self) -> None:
        if self._limiter is not None:
            self._limiter.attach()

    def close(self) -> None:
        if self._limiter is not None and not self._limiter.stays_on:
            self._limiter.detach()

    def take_sums(self) -> Tensor | None:
        return None if self._limiter is None else self._limiter.take_sums()

    def events(self, sample: Sample) -> list[Event]:
        """Return what a sample shows of the learning rate. Warn if the limit has never reached a step."""
        if self._limiter is None or self._limiter.is_superseded:
            return []
        if sample.update_scale is not None:
            self._unseen = None
        elif self._unseen is not None and "update_ratio" in sample.signals:
            self._unseen += 1
            if self._unseen >= _UNSEEN_SAMPLES:
                self._warnings.warn(
                    "limit_updates does not protect this run: optimizer.step() moves no matrix that it "
                    "bounds. If the run trains any, pass their optimizer. Embeddings, gains and biases alone "
                    "cannot be limited."
                )
        return self._watch.update(sample.step, sample.update_scale)

    def state_dict(self, *, tensors: bool) -> State:
        if self._limiter is None:
            return {}
        return {"update_limit": self._limiter.state_dict(tensors=tensors) | self._watch.state_dict()}

    def load_state_dict(self, state: State) -> None:
        """Go on with the state's limit. Its learning rate may be one that only the limit makes safe."""
        saved = state.get("update_limit")
        if saved is None or self._given == math.inf:
            return
        if self._limiter is None:
            self._limiter = self._create(saved["setting"])
            if is_first_rank():
                message = (
                    f"The run keeps its limit_updates={saved['setting']}. limit_updates=math.inf lifts it."
                )
                log_message(message, logging.INFO)
        self._limiter.load_state_dict(saved)
        self._watch.load_state_dict(saved)
        self.attach()

    def _create(self, setting: bool | float) -> UpdateLimiter:
        if self._placement.has_plain_shards:
            raise ValueError(
                "limit_updates needs whole matrices, and plain tensors do not say how tensor parallelism has "
                'split them. Split them as DTensors, or leave it out and use max_lr or on_collapse="rescue".'
            )
        return UpdateLimiter(setting, self._training.model, self._training.optimizers)
