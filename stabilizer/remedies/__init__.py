"""What can be done about an alarm. Each `Remedy` takes a model and optimizers, and knows no framework."""

from .remedy import Remedy, RemedyContext, Warn
from .repair import Repair
from .rescue import Rescue
from .stop import Raise, Stop

REMEDIES: list[type[Remedy]] = [Warn, Stop, Raise, Rescue, Repair]
"""One for each value of ``on_collapse``. docs/extending.md shows how to add one."""


def remedy_named(name: str) -> type[Remedy]:
    """Return the remedy for a value of ``on_collapse``."""
    for remedy in REMEDIES:
        if remedy.name == name:
            return remedy
    raise ValueError(f"on_collapse must be one of {tuple(one.name for one in REMEDIES)}, got {name!r}.")


__all__ = ["REMEDIES", "Remedy", "RemedyContext", "remedy_named"]
