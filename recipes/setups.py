"""The model, data and training length behind each named recipe."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from .data.tokens import NextToken, python_manual, read_text
from .model import GPT, Architecture
from .runner import Task


@dataclass(frozen=True, kw_only=True)
class Setup:
    model: Callable[[], nn.Module]
    task: Task
    lr: float  # stable on the default data, where twice this collapses
    steps: int
    warmup: int
    description: dict[str, Any]  # for the summary


def gpt(*, data: Path | None = None) -> Setup:
    """A byte-level GPT on a text file, by default the Python manual."""
    arch, length, batch_size = Architecture(), 32, 16
    tokens = read_text(data, at_least=batch_size * (length + 1)) if data else python_manual()
    return Setup(
        model=partial(GPT, arch, length=length),
        task=NextToken(tokens, length, batch_size),
        lr=0.012,
        steps=600,
        warmup=100,
        description={
            "model": "gpt",
            "architecture": asdict(arch),
            "data": data.name if data else "Python manual",
            "bytes": len(tokens),
        },
    )
