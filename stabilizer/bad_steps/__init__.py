"""Bad steps: leaving them out, and finding out why they were bad.

skipping.py decides on the device whether a step is taken, and step_hooks.py makes the optimizer obey.
batches.py holds a step's batches until its loss is known, cause.py runs a suspect one again, and findings.py
has the ranks agree on what that showed.
"""

from .batches import BatchKeeper, BoundBatch, LossFn
from .findings import Investigator
from .skipping import StepSkipper

__all__ = ["BatchKeeper", "BoundBatch", "Investigator", "LossFn", "StepSkipper"]
