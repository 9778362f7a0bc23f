"""Statistics to events. rule.py holds the rule, and docs/detection.md explains it."""

from .detector import Detector

__all__ = ["Detector"]
