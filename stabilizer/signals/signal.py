"""What the monitor asks of a signal."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import ClassVar

from torch import Tensor, nn

Key = tuple[str, ...]
"""Names what some sums are about, such as a module. It must be the same on every rank that has it."""


class Signal:
    """Measures something besides attention on each sampled step.

    It hands the monitor sums, which stay on the device until the sample is fetched, and are then added up
    over the ranks. So a mean is a sum and a count, and shards and replicas need no code of their own. If a
    method raises, the monitor warns, and the signal is absent from that sample.
    """

    names: ClassVar[tuple[str, ...]]  # each is logged as ``<name>/<block>``

    def __init__(self, model: nn.Module) -> None:
        self.model = model

    def before_step(self) -> None:
        """Take what is needed from before a sampled step."""

    def watch(self) -> AbstractContextManager[object]:
        """Return a context that lies around each of the step's batches, as for hooks."""
        return nullcontext()

    def sums(self) -> Mapping[Key, Tensor]:
        """Return this rank's sums after the optimizer's step, a vector for each key."""
        raise NotImplementedError

    def values(self, sums: Mapping[Key, list[float]]) -> dict[str, dict[str, float]]:
        """Turn the sums of all ranks into values, by name and then by block. Leave out what is unknown."""
        raise NotImplementedError
