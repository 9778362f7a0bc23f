"""What a rescue and a repair remember of a run."""

import math
from dataclasses import dataclass


@dataclass
class Progress:
    """What they have seen and done. Its fields' names are stored."""

    count: int = 0  # of the remedies so far
    sampled: bool = False  # whether there has been a sample
    highest_lr: float = 0.0  # since the last safe sample
    steady_lr: float = 0.0  # the highest that was safe without still rising
    last_lr: float = 0.0  # as applied at the latest sample
    new_at: int | None = None  # the step at which the model was just initialised
    began_trained: bool = False  # whether it showed signs of training before the first step
    lazy_state: bool = False  # whether the optimizers were seen without a state, which a step then sets up
    sigma_reparam: bool = False  # whether a remedy has switched it on
    first_step: int | None = None  # of a run that began with a new optimizer
    limited_from: int = 0  # the step from which the updates were limited, if they are
    has_had_trial: bool = False  # whether an alarm was acted on while the loss showed no harm
    # As scheduled, from step to step
    previous_lr: float = 0.0
    highest_scheduled_lr: float = 0.0
    scheduled_steps: int = 0

    @property
    def is_fine_tuning(self) -> bool:
        """Whether the run began with trained weights and a new optimizer, and so is no resume."""
        return self.began_trained and self.lazy_state

    def age(self, step: int) -> float:
        """Return the optimizer's steps so far. One that had stepped before the monitor began is old."""
        return math.inf if self.first_step is None else step - self.first_step
