"""Removing whole blocks: ``rank_layers`` chooses them, and ``prune_layers`` takes them out.

A block is missed least if it barely turns the hidden state, and by TAPPA's rule if its queries are
predictable too. After removal the config and the layers' numbers are rewritten, to leave a model that
transformers could have built itself.
"""

import copy
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from .._torch import tree_map_only
from ..capture import evaluating, intercept
from ..records import AttentionCall
from ..stats.similarity import pair_similarity
from .stack import DecoderStack, arguments_by_name, find_stack

_WINDOW = 1024  # the most tokens in one forward pass
_STRIDE = 256  # tokens between the starts of two windows
Texts = Tensor | Iterable[Tensor | Sequence[int]]
Model = TypeVar("Model", bound=nn.Module)


@dataclass(frozen=True)
class Ranking:
    """Tensors of shape ``[layers]``, and the order in which to remove layers."""

    block_influence: Tensor  # mean over tokens of 1 − cos(block input, block output)
    q_similarity: Tensor  # before RoPE, mean over heads and windows
    score: Tensor
    order: list[int]  # lowest score first


def rank_layers(model: nn.Module, texts: Texts, *, beta: float = 0.0) -> Ranking:
    """Score each layer by block influence + ``beta`` × (1 − q-similarity), both scaled to [0, 1].

    By default that is influence alone, which did best over the models in docs/compress.md.
    ``texts`` holds token ids without padding: ``tokenizer(strings).input_ids``, or a tensor [tokens] or
    [texts, tokens]. Each is read in windows of up to 1,024 tokens, 256 apart. The model is not changed.
    """
    if not 0 <= beta < math.inf:
        raise ValueError(f"beta weighs q-similarity and must be 0 or more, got beta={beta}. Try 0.1 to 0.3.")
    stack = find_stack(model)
    windows = _windows(texts, stack)
    influence, similarity = torch.zeros(2, len(stack.blocks), dtype=torch.float64)

    def add(index: int, before: Tensor, after: Tensor, queries: Tensor) -> None:
        influence[index] += float((1 - F.cosine_similarity(before.float(), after.float(), dim=-1)).sum())
        similarity[index] += float(pair_similarity(queries).mean())

    with watch_blocks(stack, add):
        for ids in windows:
            stack.decoder(input_ids=ids[None].to(stack.decoder.device), use_cache=False)
    if not (influence + similarity).isfinite().all():
        raise ValueError(
            "The model's activations are not finite, so its layers cannot be ranked. "
            "Check the weights, or run the model in bfloat16 or float32."
        )
    return ranking(influence / sum(len(ids) for ids in windows), similarity / len(windows), beta)


def ranking(influence: Tensor, similarity: Tensor, beta: float) -> Ranking:
    """Rank the layers, given their block influence and q-similarity, both [layers]."""
    score = _unit_range(influence) + beta * (1 - _unit_range(similarity))
    return Ranking(influence, similarity, score, score.argsort(stable=True).tolist())


def _unit_range(values: Tensor) -> Tensor:
    low, high = values.aminmax()
    return (values - low) / (high - low) if high > low else torch.zeros_like(values)


@contextmanager
def watch_blocks(
    stack: DecoderStack, observe: Callable[[int, Tensor, Tensor, Tensor], None]
) -> Iterator[None]:
    """Evaluate without gradients, calling ``observe(layer, input, output, queries before RoPE)``."""
    latest: dict[str, Any] = {}

    def remember(attention: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        latest.clear()
        latest.update(arguments_by_name(attention, args, kwargs))

    def finish(
        index: int, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any
    ) -> None:
        before = args[0] if args else kwargs["hidden_states"]
        after = output if isinstance(output, Tensor) else output[0]
        observe(index, before, after, _unrotated_queries(stack.attentions[index], dict(latest)))

    with ExitStack() as attached:
        attached.enter_context(evaluating(stack.decoder))
        attached.enter_context(torch.compiler.set_stance("force_eager"))  # compiled code misses late hooks
        for index, (block, attention) in enumerate(zip(stack.blocks, stack.attentions, strict=True)):
            attached.enter_context(attention.register_forward_pre_hook(remember, with_kwargs=True))
            attached.enter_context(block.register_forward_hook(partial(finish, index), with_kwargs=True))
        yield


def _unrotated_queries(attention: nn.Module, arguments: dict[str, Any]) -> Tensor:
    """Return the queries [B, H, T, D] before RoPE, by running the attention with every token at position 0.

    That holds for any pairing of coordinates, partial rotation, fused projection or query norm.
    """
    for name, axis in (("position_embeddings", -2), ("position_ids", -1)):
        if name in arguments:
            arguments[name] = tree_map_only(Tensor, partial(_repeat_first, axis=axis), arguments[name])
    calls: list[AttentionCall] = []
    with intercept(attention, observe=lambda _, call: calls.append(call)):
        attention(**arguments)
    if not calls or calls[0].query is None:
        raise ValueError(
            f"rank_layers cannot see the queries of {type(attention).__name__}. "
            'Call model.set_attn_implementation("sdpa") first.'
        )
    return calls[0].query


def _repeat_first(tensor: Tensor, axis: int) -> Tensor:
    return tensor.narrow(axis, 0, 1).expand_as(tensor)


def _windows(texts: Texts, stack: DecoderStack) -> list[Tensor]:
    """Check the texts, and cut them into overlapping windows of token ids."""
    config = stack.decoder.config
    size = min(_WINDOW, getattr(config, "max_position_embeddings", _WINDOW))
    stride = min(_STRIDE, size - 1)
    remedy = "Pass token ids without padding, such as tokenizer(list_of_strings).input_ids."
    windows = []
    for number, text in enumerate([texts] if isinstance(texts, Tensor) and texts.ndim == 1 else texts):
        ids = None if isinstance(text, str) or not isinstance(text, Iterable) else torch.as_tensor(text)
        if ids is None or ids.ndim != 1 or len(ids) < 2 or ids.is_floating_point():
            raise ValueError(f"Text {number} is not a sequence of two or more token ids. {remedy}")
        if ids.min() < 0 or ids.max() >= config.vocab_size:
            raise ValueError(
                f"Text {number} has ids outside the vocabulary of {config.vocab_size}. "
                "Use the model's tokenizer."
            )
        starts = range(0, max(len(ids) - size, 0) + stride, stride)  # until one reaches the end
        windows += [ids[start : start + size].long() for start in starts]
    if not windows:
        raise ValueError(f"rank_layers got no text. {remedy}")
    return windows


def prune_layers(model: Model, layers: Iterable[int]) -> Model:
    """Remove the blocks numbered ``layers`` in place, renumber the rest, and return the model.

    It then generates, saves and reloads as a plain Hugging Face model with fewer layers.
    """
    stack = find_stack(model)
    kept = _kept_layers(layers, len(stack.blocks))
    # Copies, because other models may have been built from the same config object.
    holders: list[Any] = [m for m in model.modules() if isinstance(vars(m).get("config"), PreTrainedConfig)]
    configs = copy.deepcopy([holder.config for holder in holders])
    config = configs[holders.index(stack.decoder)]
    _shorten_config(config, kept, len(stack.blocks))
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


def _kept_layers(layers: Iterable[int], count: int) -> list[int]:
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


def _shorten_config(config: PreTrainedConfig, kept: list[int], count: int) -> None:
    for name, value in list(vars(config).items()):
        if "layer" in name and isinstance(value, (list, tuple)) and len(value) == count:  # as layer_types
            setattr(config, name, type(value)(value[index] for index in kept))
    config.num_hidden_layers = len(kept)


def _require_reloadable(stack: DecoderStack, config: PreTrainedConfig, kept: list[int]) -> None:
    """Refuse where a block is built from its number, so that the saved model would load as another."""
    before, after = (_block_structures(type(stack.decoder), c) for c in (stack.decoder.config, config))
    for new, old in enumerate(kept):
        differences = sorted({name for name, _ in before[old] ^ after[new]})
        if differences:
            raise ValueError(
                f"{type(stack.decoder).__name__} builds a layer from its number: as layer {new}, layer {old} "
                f"would reload with another {differences[0]!r}, so nothing was removed. "
                "Removing only the last layers keeps every number."
            )


def _block_structures(cls: type[PreTrainedModel], config: PreTrainedConfig) -> list[set[tuple[str, Any]]]:
    """Describe each block that this config builds: its classes, weights' shapes and settings, by name."""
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
