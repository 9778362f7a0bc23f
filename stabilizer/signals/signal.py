"""What the monitor asks of a signal."""

import re
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar

from torch import Tensor, nn

from ..distributed import Placement
from ..gradients import LossScale

Key = tuple[str, ...]
"""Names what some sums are about, such as a module. It must be the same on every rank that has it."""


def block_of(module: str) -> str:
    """Return a module's name up to its first number, as in ``layers.3``."""
    return re.sub(r"((^|\.)\d+)\..*", r"\1", module)


class Signal:
    """Measures something besides attention on each sampled step.

    It hands the monitor sums, which stay on the device until the sample is fetched, and are then added up
    over the ranks. So a mean is a sum and a count, and shards and replicas need no code of their own. If a
    method raises, the monitor warns, and the signal is absent from that sample.
    """

    names: ClassVar[tuple[str, ...]]  # each is logged as ``<name>/<block>``
    placement: Placement  # The monitor sets these two before it calls any method.
    loss_scale: LossScale

    def __init__(self, model: nn.Module) -> None:
        self.model = model

    def before_step(self) -> None:
        """Take what is needed from before a sampled step."""

    def watch(self) -> AbstractContextManager[object]:
        """Return a context that lies around each of the step's batches, as for hooks."""
        return nullcontext()

    def modules(self) -> Iterable[nn.Module]:
        """Return the modules whose calls `after_forward` is to see in this step."""
        return ()

    def after_forward(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any
    ) -> None:
        """Read a call of one of the `modules`. Compiled code makes none, and a recomputation is left out."""

    def sums(self) -> Mapping[Key, Tensor]:
        """Return this rank's sums after the optimizer's step, a vector for each key."""
        raise NotImplementedError

    def values(self, sums: Mapping[Key, list[float]]) -> dict[str, dict[str, float]]:
        """Turn the sums of all ranks into values, by name and then by block. Leave out what is unknown."""
        raise NotImplementedError
