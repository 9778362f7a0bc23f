"""Samples to events, and to a record of the run's health. docs/detection.md explains the rule."""

from .bad_gradients import BadGradientRule, GradientNormWatch
from .detector import ESCALATION, Detector
from .messages import format_list, format_number
from .routers import RouterWatch
from .spike_messages import streak_event
from .spikes import SpikeFinder, Streak
from .thresholds import LASTING_STEPS, NAN_STREAK_STEPS
from .update_scale import UpdateScaleWatch

__all__ = [
    "ESCALATION",
    "LASTING_STEPS",
    "NAN_STREAK_STEPS",
    "BadGradientRule",
    "Detector",
    "GradientNormWatch",
    "RouterWatch",
    "SpikeFinder",
    "Streak",
    "UpdateScaleWatch",
    "format_list",
    "format_number",
    "streak_event",
]
