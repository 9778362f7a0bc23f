"""Statistics to events. docs/detection.md gives the rule and how well it does."""

from .detector import Detector

__all__ = ["Detector"]
