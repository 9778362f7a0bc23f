"""The model, data and training length behind each named recipe."""

import logging
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from torch import nn

import stabilizer

from .data.images import Classify, digits, read_images
from .data.tokens import NextToken, library_source, python_manual, read_text
from .model import GPT, Architecture, ViT
from .runner import Task, TrainingResult, train, warmup_cosine

_LARGE = Architecture(layers=6, width=384, heads=6, split_qkv=True)  # 10.6 million parameters


def build_model(model: Callable[[], nn.Module], seed: int, *, reparam: bool) -> nn.Module:
    """Build a model whose weights depend only on the seed. Recipes and benchmarks all start here."""
    torch.manual_seed(seed)
    if not reparam:
        return model()
    logging.getLogger("stabilizer.reparam").setLevel(logging.WARNING)
    return stabilizer.sigma_reparam(model(), gamma=1.0)


@dataclass(frozen=True, kw_only=True)
class Setup:
    """A model, a task and a training schedule."""

    model: Callable[[Architecture], nn.Module]
    architecture: Architecture
    task: Task
    lr: float  # for the small sizes on the default data: it raises no alarm, and twice this collapses
    steps: int
    warmup: int
    weight_decay: float = 0.0
    about: dict[str, Any]

    @property
    def description(self) -> dict[str, Any]:
        """The setup's entries in a summary."""
        training = {"steps": self.steps, "warmup": self.warmup, "weight_decay": self.weight_decay}
        return {**self.about, "architecture": asdict(self.architecture), **training}

    def with_steps(self, steps: int | None) -> Self:
        """Return a copy with that many steps, if given, and a warm-up that is at most half of them."""
        return self if steps is None else replace(self, steps=steps, warmup=min(self.warmup, steps // 2))

    def with_architecture(self, **architecture: Any) -> Self:
        """Return a copy with these fields of the architecture changed."""
        return replace(self, architecture=replace(self.architecture, **architecture))

    def build(self, seed: int, *, reparam: bool = False) -> nn.Module:
        return build_model(partial(self.model, self.architecture), seed, reparam=reparam)

    def train(self, model: nn.Module, *, lr: float, seed: int, **options: Any) -> TrainingResult:
        """Train a model on this setup's task and schedule. ``options`` are those of ``runner.train``."""
        options |= {
            "schedule": warmup_cosine(self.steps, warmup=self.warmup),
            "weight_decay": self.weight_decay,
        }
        return train(model, self.task, lr=lr, steps=self.steps, seed=seed, **options)


def gpt(*, data: Path | None = None, large: bool = False) -> Setup:
    """A byte-level GPT on a text file, by default the Python manual or, if large, the standard library."""
    length, batch_size = (256, 32) if large else (32, 16)
    if data:
        source, tokens = data.name, read_text(data, at_least=batch_size * (length + 1))
    elif large:
        source, tokens = "Python standard library", library_source()
    else:
        source, tokens = "Python manual", python_manual(layout=False)
    return Setup(
        model=partial(GPT, length=length, counts=tokens.bincount(minlength=256)),
        architecture=_LARGE if large else Architecture(layers=3, width=96, heads=8, split_qkv=True),
        task=NextToken(tokens, length, batch_size),
        lr=0.008 if large else 0.014,
        steps=800 if large else 400,
        warmup=80 if large else 5,
        weight_decay=0.1,
        about={"model": "gpt", "data": source, "bytes": len(tokens), "length": length, "batch": batch_size},
    )


def post_norm_gpt(*, data: Path | None = None) -> Setup:
    """The demo's post-LN GPT. Just past its best learning rate, it collapses on every seed."""
    return replace(gpt(data=data).with_architecture(norm="post"), lr=0.0085, steps=600, warmup=40)


def sweep_gpt(*, data: Path | None = None, tiny: bool = True) -> Setup:
    """A GPT for sweeps: with a warm-up long enough to be missed, and by default tiny, to train hundreds.

    The tiny one has no weight decay, whose strength changes with the learning rate, and no head start on the
    tokens' frequencies.
    """
    if not tiny:
        return replace(gpt(data=data), warmup=40)
    architecture = Architecture(layers=3, width=32, heads=2)
    return replace(gpt(data=data), model=GPT, architecture=architecture, warmup=40, weight_decay=0.0)


def vit(*, data: Path | None = None, large: bool = False) -> Setup:
    """A ViT on a folder of images, by default scikit-learn's digits, cut into 4×4 patches or 8×8 if large."""
    skipped: list[Path] = []
    images = read_images(data, skipped.append) if data else digits()
    task = Classify(*images, batch_size=128 if large else 32, label_smoothing=0.1)
    patch = max(task.side // (8 if large else 4), 1)
    return Setup(
        model=partial(ViT, channels=task.channels, side=task.side, patch=patch, classes=task.classes),
        architecture=_LARGE if large else Architecture(heads=2, split_qkv=True, weight_std=0.125),
        task=task,
        lr=0.008 if large else 0.007,
        steps=500,
        warmup=50 if large else 60,
        weight_decay=0.05,
        about={
            "model": "vit",
            "data": data.resolve().name if data else "scikit-learn digits",
            "images": len(task.train.labels),
            "held_out": len(task.held_out.labels),
            "classes": task.classes,
            "skipped": [
                str(path.relative_to(data or "")).encode(errors="replace").decode() for path in skipped
            ],
            "patch": patch,
            "batch": task.batch_size,
            "label_smoothing": task.label_smoothing,
        },
    )
