"""What the size of a run's steps shows before any harm: that they need a limit, or a tighter one.

The constants were chosen on the tuning runs of ``stabilizer bench detect``.
"""

import math
from statistics import median

from ..records import BOUND_RAMP_STEPS, LIMITED_FACTOR, LR_JUMP, Health, Sample
from .progress import Progress

FIRST_STEPS = 10  # in which a warm-up may rise very fast, and Adam's steps are at their largest
_LARGE_STEP = 0.03  # the least spectral norm that a step can have. Adam's have several times their least.
_LARGE_MUON_STEP = 0.08  # Muon's have just that
_UNSTEADY_SHARE = 0.5  # of those, while attention changes fast. Some well-tuned runs take such steps too.
_SETTLING_STEPS = 30  # before which it changes fast in any run


def are_large(sample: Sample, health: Health, *, age: float, width: float, has_muon: bool) -> bool:
    """Return whether the sampled step was so large that the update limit would have cut it."""
    ratios, sizes = (sample.signals.get(name, {}) for name in ("update_ratio", "weight_rms"))
    changes = [
        ratios[block] * size for block, size in sizes.items() if block in ratios and block[-1:].isdigit()
    ]
    if not changes or age < FIRST_STEPS:
        return False
    share = 1 if health.is_safe or age < _SETTLING_STEPS else _UNSTEADY_SHARE
    # No matrix has a spectral norm below its entries' root mean square times the root of its width.
    return median(changes) * math.sqrt(width) > share * (_LARGE_MUON_STEP if has_muon else _LARGE_STEP)


def follow_high_raise(sample: Sample, progress: Progress) -> bool:
    """Return whether the learning rate has left a steady one behind, and the limit cuts its steps deeply.

    While the limit's bound is still rising, or is a fine-tune's, a deep cut proves nothing.
    """
    if progress.is_fine_tuning or progress.age(sample.step) < BOUND_RAMP_STEPS:
        return False
    is_raised = 0 < LR_JUMP * progress.steady_lr < (sample.lr or 0)
    return is_raised and LIMITED_FACTOR * (sample.update_scale or 1) <= 1
