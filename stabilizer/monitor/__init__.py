"""The monitor, which joins the stages: capture, statistics, detection, reporting and remedies."""

from .monitor import AttentionMonitor

__all__ = ["AttentionMonitor"]
