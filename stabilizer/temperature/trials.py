"""Running the same few batches again and again, without a trace on the model or the random state."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from ..capture import evaluating

MAX_BATCHES = 256  # every trial runs them all, and a loader may never end
RunBatch = Callable[[Any], Any]


def collect_batches(batches: Iterable[Any], argument: str = "batches") -> list[Any]:
    """Read the batches once, so that a shuffling loader or a generator gives every trial the same ones."""
    if isinstance(batches, (Tensor, Mapping, str)):
        raise TypeError(f"{argument} is one {type(batches).__name__}. Pass a list of batches: [batch].")
    found = list(islice(batches, MAX_BATCHES + 1))
    if not found:
        raise ValueError(f"{argument} is empty. Pass a few batches, such as list(islice(loader, 8)).")
    if len(found) > MAX_BATCHES:
        raise ValueError(
            f"{argument} has more than {MAX_BATCHES} batches, and every trial runs them all. "
            "Pass a few, such as list(islice(loader, 8))."
        )
    return found


def batch_runner(model: nn.Module, run: RunBatch | None) -> RunBatch:
    """Return ``run``, or by default ``model(**batch)`` for a mapping and else ``model(batch)``."""
    return run or (lambda batch: model(**batch) if isinstance(batch, Mapping) else model(batch))


@contextmanager
def trial(model: nn.Module) -> Iterator[None]:
    """Evaluate without gradients. Every trial draws the same random numbers, and uses none up."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"Expected a torch.nn.Module, got {type(model).__name__}. Pass the model itself.")
    devices = sorted({p.device.index for p in model.parameters() if p.is_cuda})
    with evaluating(model), torch.random.fork_rng(devices):
        yield
