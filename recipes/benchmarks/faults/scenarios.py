"""The benchmark's families, the faults that are injected into them, and what each fault's true cause is."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from ...data.tokens import NextToken, library_source
from ..detection import families
from ..detection.families import Family, on_split_text

TUNING = {
    "gpt": on_split_text("gpt", 0.008),
    "bert": on_split_text("bert", 0.004),
    "pythia-14m": replace(families.fine_tuning("EleutherAI/pythia-14m", 0), rates=(1e-4,), steps=160),
}
HELD_OUT = {
    "llama": on_split_text("llama", 0.004),
    "encoder": on_split_text("encoder", 0.008),
    "gpt2": on_split_text("gpt2", 0.008, layout=False),
    "mixtral": on_split_text("mixtral", 0.004),
}
UNDER_FAULTS = {  # the alarm's held-out families in which the recommended setting meets faults
    "stablelm": on_split_text("stablelm", 0.004),
    "electra": on_split_text("electra", 0.002),
}
FAMILIES = TUNING | HELD_OUT | UNDER_FAULTS

BAD_BATCHES = ("nan", "infinite", "random tokens", "repeated token", "shuffled labels")
DATA_CHANGES = ("half of it code", "a cipher")
LR_JUMPS = {"lasting jump": (30, math.inf), "short jump": (100, 3)}  # the factor, and for how many steps
BIT_FLIPS = ("flipped gradient bit", "flipped activation bit")
LENGTHS = (1, 10, 40)
STARTS = {"early": 0.15, "late": 0.7}  # as a share of the run
_code = cache(library_source)
_SINGLES = (0, 12, 24)  # A fault of one step comes three times, at these distances from its start.


class Batch(NamedTuple):
    inputs: Tensor  # [rows, tokens]
    targets: Tensor
    weights: Tensor  # [rows], on each row's loss


class Scenario(NamedTuple):
    """One fault in a run. Without a ``kind`` the run is clean, and ``length`` steps shorter."""

    kind: str = ""
    start: str = ""
    length: int = 0

    def steps(self, family: Family) -> list[int]:
        """Return the steps that have the fault."""
        if not self.kind:
            return []
        first = round(STARTS[self.start] * family.steps)
        if self.length == 1:
            return [first + distance for distance in _SINGLES]
        return list(range(first, min(first + self.length, family.steps)))

    @property
    def true_cause(self) -> str:
        return (
            "weights" if self.kind in LR_JUMPS else "not_reproducible" if self.kind in BIT_FLIPS else "data"
        )


def scenarios(family: Family) -> Iterator[Scenario]:
    for start in STARTS:
        yield from (Scenario(kind, start, length) for kind in BAD_BATCHES for length in LENGTHS)
        yield from (Scenario(kind, start, family.steps) for kind in DATA_CHANGES)
        yield from (Scenario(kind, start, int(min(n, family.steps))) for kind, (_, n) in LR_JUMPS.items())
        yield from (Scenario(kind, start, 1) for kind in BIT_FLIPS)


def spoiled(batch: Batch, kind: str, *, classes: int, token: int, generator: torch.Generator) -> Batch:
    """Return a good batch with a fault. ``token`` is the one that is repeated."""
    inputs, targets, weights = (part.clone() for part in batch)
    if kind in ("nan", "infinite"):
        weights[torch.randint(len(weights), (), generator=generator)] = (
            math.nan if kind == "nan" else math.inf
        )
    elif kind == "random tokens":
        tokens = torch.randint(classes, (len(inputs), inputs.shape[1] + 1), generator=generator)
        inputs, targets = tokens[:, :-1], tokens[:, 1:]
    elif kind == "repeated token":
        inputs[:] = targets[:] = token
    elif kind == "shuffled labels":
        targets = targets.flatten()[torch.randperm(targets.numel(), generator=generator)].view_as(targets)
    elif kind == "a cipher":  # as easy to learn as the text itself, and wholly new
        inputs, targets = (inputs + 1) % classes, (targets + 1) % classes
    elif kind == "half of it code":  # To a model with other tokens than bytes, it is noise.
        code = NextToken(_code(), inputs.shape[1], len(inputs[::2]))
        inputs[::2], targets[::2] = next(code.batches(generator))
    return Batch(inputs, targets, weights)


def with_flipped_bit(values: Tensor, generator: torch.Generator) -> Tensor:
    """Return float32 values with the highest exponent bit of one entry flipped."""
    flipped = values.detach().clone(memory_format=torch.contiguous_format)
    flipped.view(-1).view(torch.int32)[torch.randint(values.numel(), (), generator=generator)] ^= 1 << 30
    return values + (flipped - values.detach())
