"""Run each checkpoint once on the user's text, and keep what is known of every head."""

import inspect
import json
import os
import re
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from rich.console import Console
from rich.text import Text
from torch import Tensor

from ...errors import InputError
from ...heads import LayerHeads, describe
from ...heads.labels import MIN_TOKENS
from ...measuring import measure
from ...records import LayerStats
from .loading import load_model, load_tokenizer

_CHARACTERS_PER_TOKEN = 64  # generous; it spares tokenizing a whole corpus


@dataclass(frozen=True)
class Head:
    """One row of heads.csv. None is not measured, or does not apply."""

    layer: str
    head: int
    label: str | None
    share: float | None
    spacing: float | None
    stripe_key: int | None
    entropy: float | None
    normalized_entropy: float | None
    effective_span: float | None
    max_logit: float | None
    q_similarity: float | None
    window_similarity: float | None
    adjacent_similarity: float | None
    key_similarity: float | None
    dominant_channel: int | None
    channel_weight: float | None
    period: float | None


@dataclass(frozen=True)
class Inspection:
    """What one model's attention did on the text."""

    name: str
    tokens: int
    loss: float | None  # of a causal language model, on the text
    layers: dict[str, list[Head]]  # in call order; empty where not measured
    maps: dict[str, Tensor]  # layer -> [heads, t, t]
    notes: list[str]

    @property
    def heads(self) -> list[Head]:
        return [head for heads in self.layers.values() for head in heads]

    @property
    def short_names(self) -> dict[str, str]:
        """Each layer's name without the parts that all share: "3" for model.layers.3.self_attn."""
        parts = [layer.split(".") for layer in self.layers]
        start = _common_prefix_length(parts)
        end = _common_prefix_length([part[::-1] for part in parts])
        return {".".join(part): ".".join(part[start : len(part) - end] or part) for part in parts}


def _common_prefix_length(lists: list[list[str]]) -> int:
    """Count the leading items that all the lists have in common."""
    return len(list(takewhile(lambda items: len(set(items)) == 1, zip(*lists, strict=False))))


def inspect_all(
    sources: Sequence[str], path: Path, *, tokens: int, tokenizer: str | None, device: str, dtype: str
) -> tuple[list[Inspection], dict[str, str]]:
    """Measure each model on the first ``tokens`` tokens of the text at ``path``.

    Returns the inspections, and by name why each other model could not be measured: a killed run may leave
    half a checkpoint. Raises ``InputError`` if none could.
    """
    text = _read_text(path, tokens * _CHARACTERS_PER_TOKEN)
    try:
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"There is no device {device!r} here. Pass --device cpu.") from error
    sources = _in_step_order(list(dict.fromkeys(sources)))
    results, failures = [], {}
    console = Console(stderr=True)
    for source, name, own in zip(
        sources, _display_names(sources), _load_tokenizers(sources, tokenizer), strict=True
    ):
        console.print(Text(f"Measuring {name}", "dim"), soft_wrap=True)
        try:
            with warnings.catch_warnings(record=True) as caught:
                warnings.filterwarnings("always", "stabilizer")
                model = load_model(source, dtype=dtype).to(device)
                results.append(_inspect(name, model, _encode(text, path, own, model, source, tokens)))
            results[-1].notes[:0] = [
                str(w.message) for w in caught if str(w.message).startswith("stabilizer")
            ]
        except InputError as error:
            failures[name] = str(error)
        model = None  # so that two are never held at once
    if not results:
        raise InputError(" ".join(dict.fromkeys(failures.values())))
    return results, failures


def _read_text(path: Path, characters: int) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(characters).strip()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. --text takes a text file.") from error
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8, and pass it to --text.")
    if not text:
        raise InputError(f"{path} is empty. --text takes a few paragraphs like the model's data.")
    return text


def _in_step_order(sources: list[str]) -> list[str]:
    """Sort the checkpoints of one run by step, since a shell expands checkpoint-* with 1000 before 500."""
    matches = [re.fullmatch(r"(.*checkpoint-)(\d+)/?", source) for source in sources]
    steps = {match.string: int(match[2]) for match in matches if match}
    one_run = len(steps) == len(sources) and len({match[1] for match in matches if match}) == 1
    return sorted(sources, key=steps.__getitem__) if one_run else sources


def _display_names(sources: list[str]) -> list[str]:
    """Name each folder by its path below the folders' common parent. Hub names stay as they are."""
    folders = {source: Path(os.path.abspath(source)) for source in sources if Path(source).is_dir()}
    root = os.path.commonpath([folder.parent for folder in folders.values()]) if folders else ""
    return [str(folders[source].relative_to(root)) if source in folders else source for source in sources]


def _load_tokenizers(sources: list[str], chosen: str | None) -> list[Any]:
    """Load a tokenizer for each source, or None where there is none.

    A Trainer's checkpoints often have none, and then borrow that of a like model among the sources.
    """
    own: dict[str, Any] = {}
    for source in sources:
        if not Path(source).is_dir():
            own[source] = load_tokenizer(chosen or source)
        elif chosen is None:
            with suppress(InputError):
                own[source] = load_tokenizer(source)
    if chosen is not None:
        return [load_tokenizer(chosen)] * len(sources)
    spares = {_vocabulary_key(source): tokenizer for source, tokenizer in reversed(own.items())}
    return [own[source] if source in own else spares.get(_vocabulary_key(source)) for source in sources]


def _vocabulary_key(source: str) -> tuple[str, int | None] | str:
    """Return what two models share if one's tokenizer suits the other: type and vocabulary size."""
    import transformers

    with suppress(OSError, ValueError):  # loading the model will say what is wrong
        adapter = Path(source, "adapter_config.json")
        base = json.loads(adapter.read_bytes()).get("base_model_name_or_path") if adapter.is_file() else None
        config = transformers.AutoConfig.from_pretrained(base or source, trust_remote_code=False)
        return config.model_type, getattr(config.get_text_config(), "vocab_size", None)
    return source


def _encode(text: str, path: Path, tokenizer: Any, model: Any, source: str, tokens: int) -> Tensor:
    """Tokenize the text to [1, tokens] on the model's device, or fewer if it has fewer positions."""
    if model.main_input_name != "input_ids":
        raise InputError(
            f"{source} does not read text. Run it on its own data inside stabilizer.measure(model)."
        )
    if tokenizer is None:
        raise InputError(f"{source} holds no tokenizer that loads. Name one with --tokenizer.")
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None) or tokens
    if hasattr(getattr(model.base_model, "embeddings", None), "padding_idx"):
        positions -= model.base_model.embeddings.padding_idx + 1  # RoBERTa counts positions from there
    limit = min(tokens, positions) if positions > 0 else tokens
    ids = torch.tensor([tokenizer(text, truncation=True, max_length=limit).input_ids])
    if ids.shape[1] < 2:
        raise InputError(f"{path} is too short to attend over. Pass at least {MIN_TOKENS} tokens to --text.")
    if ids.max() >= model.get_input_embeddings().weight.shape[0]:
        raise InputError(f"The tokenizer has tokens that {source} lacks. Name its own with --tokenizer.")
    return ids.to(model.device)


def _inspect(name: str, model: Any, ids: Tensor) -> Inspection:
    """Run the model once on ``ids`` [1, tokens], and collect every head's statistics and label."""
    inputs: dict[str, Any] = {"input_ids": ids}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = F.pad(ids, (1, -1), value=model.config.decoder_start_token_id or 0)
    if "use_cache" in inspect.signature(model.forward).parameters:
        inputs["use_cache"] = False
    with torch.no_grad(), describe(model) as kinds, measure(model) as stats:
        output = model(**inputs, return_dict=True)
    notes = []
    layers = {layer: _heads_of_layer(layer, stats[layer], kinds.get(layer, LayerHeads())) for layer in stats}
    if not any(layers.values()):
        raise InputError(f"{name} has no softmax attention that can be measured.")
    if ids.shape[1] < MIN_TOKENS:
        notes.append(f"Heads are labelled from {MIN_TOKENS} tokens on, and it ran on {ids.shape[1]}.")
    loss = None
    if model.can_generate() and not model.config.is_encoder_decoder and "logits" in output:
        loss = float(F.cross_entropy(output.logits[0, :-1].float(), ids[0, 1:]))
    maps = {layer: kind.maps for layer, kind in kinds.items() if kind.maps is not None}
    return Inspection(name, ids.shape[1], loss, layers, maps, notes)


def _heads_of_layer(layer: str, stats: LayerStats, kinds: LayerHeads) -> list[Head]:
    """Join a layer's statistics and labels into one record for each head."""
    if stats.entropy is None:
        return []
    count = len(stats.entropy)
    columns = {**vars(stats), **vars(kinds), "label": kinds.labels}
    del columns["labels"], columns["maps"]
    lists = {
        name: values.tolist() if isinstance(values, Tensor) else values or [None] * count
        for name, values in columns.items()
    }
    return [Head(layer, head, **{name: lists[name][head] for name in lists}) for head in range(count)]
