"""``prune_layers``: remove whole blocks, and leave a model that transformers could have built itself."""

import copy
import operator
from collections.abc import Iterable
from typing import Any, TypeVar

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from .stack import Stack, find_stack

Model = TypeVar("Model", bound=nn.Module)


def prune_layers(model: Model, layers: Iterable[int]) -> Model:
    """Remove the blocks numbered ``layers`` in place, renumber the rest, and return the model.

    It then generates, saves and reloads as a plain Hugging Face model with fewer layers.
    """
    stack = find_stack(model)
    kept = _kept(layers, len(stack.blocks))
    # Copies, because other models may have been built from the same config object.
    holders: list[Any] = [m for m in model.modules() if isinstance(vars(m).get("config"), PreTrainedConfig)]
    configs = copy.deepcopy([holder.config for holder in holders])
    config = configs[holders.index(stack.decoder)]
    _shorten(config, kept, len(stack.blocks))
    _require_reloadable(stack, config, kept)

    for holder, new in zip(holders, configs, strict=True):
        holder.config = new
    for index in reversed(range(len(stack.blocks))):
        if index not in kept:
            del stack.blocks[index]
    for index, block in enumerate(stack.blocks):
        for module in block.modules():
            if isinstance(vars(module).get("layer_idx"), int):
                vars(module)["layer_idx"] = index  # its place in the KV cache
    return model


def _kept(layers: Iterable[int], count: int) -> list[int]:
    try:
        removed = [operator.index(layer) for layer in layers]
    except TypeError:
        raise TypeError(
            f"prune_layers takes a list of layer numbers, got {layers!r}. "
            "For the four least useful, pass rank_layers(model, texts).order[:4]."
        ) from None
    if len(set(removed)) < len(removed) or not set(removed) <= set(range(count)):
        raise ValueError(f"layers={removed} must be distinct numbers from 0 to {count - 1}.")
    if len(removed) == count:
        raise ValueError(f"layers={removed} would remove all {count} layers. Leave at least one.")
    return [index for index in range(count) if index not in removed]


def _shorten(config: PreTrainedConfig, kept: list[int], count: int) -> None:
    for name, value in list(vars(config).items()):
        if "layer" in name and isinstance(value, (list, tuple)) and len(value) == count:  # as layer_types
            setattr(config, name, type(value)(value[index] for index in kept))
    config.num_hidden_layers = len(kept)


def _require_reloadable(stack: Stack, config: PreTrainedConfig, kept: list[int]) -> None:
    """Refuse where a block is built from its number, so that the saved model would load as another."""
    before, after = (_blueprints(type(stack.decoder), c) for c in (stack.decoder.config, config))
    for new, old in enumerate(kept):
        differences = sorted({name for name, _ in before[old] ^ after[new]})
        if differences:
            raise ValueError(
                f"{type(stack.decoder).__name__} builds a layer from its number: as layer {new}, layer {old} "
                f"would reload with another {differences[0]!r}, so nothing was removed. "
                "Removing only the last layers keeps every number."
            )


def _blueprints(cls: type[PreTrainedModel], config: PreTrainedConfig) -> list[set[tuple[str, Any]]]:
    """For each block that this config builds: its classes, weights' shapes and settings, by name."""
    with torch.device("meta"), torch.random.fork_rng(devices=[]):
        blocks = find_stack(cls(copy.deepcopy(config))).blocks
    return [
        {(name, parameter.shape) for name, parameter in block.named_parameters()}
        | {(name, type(module)) for name, module in block.named_modules()}
        | {
            (f"{name}.{key}".lstrip("."), value)
            for name, module in block.named_modules()
            for key, value in vars(module).items()
            if key != "layer_idx" and isinstance(value, (int, float, str))
        }
        for block in blocks
    ]
