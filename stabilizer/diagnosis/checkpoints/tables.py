"""Inspections as tables and sentences."""

import csv
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import astuple, fields
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import Any

from rich import box
from rich.table import Column, Table
from rich.text import Text

from ...heads.labels import LABELS
from ..style import format_number
from .inspection import Head, Inspection

_MAX_ROWS = 16  # of heads in the terminal
_NOTABLE_CHANGE = 0.1  # of a layer's normalised entropy between checkpoints


def sorted_by_entropy(heads: Iterable[Head]) -> list[Head]:
    """Return the heads with a finite normalised entropy, lowest first."""
    known = [h for h in heads if h.normalized_entropy is not None and math.isfinite(h.normalized_entropy)]
    return sorted(known, key=lambda head: head.normalized_entropy or 0.0)


def layer_entropy(result: Inspection) -> dict[str, float]:
    """Return the mean normalised entropy of each measured layer."""
    values = {
        layer: [head.normalized_entropy for head in heads if head.normalized_entropy is not None]
        for layer, heads in result.layers.items()
    }
    return {layer: fmean(heads) for layer, heads in values.items() if heads}


def summarize(result: Inspection) -> dict[str, Any]:
    """Return a model's entry in summary.json."""
    entropy = layer_entropy(result)
    logits = [head.max_logit for head in result.heads if head.max_logit is not None]
    counts = Counter(head.label for head in result.heads)
    return {
        "model": result.name,
        "tokens": result.tokens,
        "loss": result.loss,
        "normalized_entropy": fmean(entropy.values()) if entropy else None,
        "max_logit": max(logits, key=lambda value: (math.isnan(value), value), default=None),
        "labels": {label: counts[label] for label in LABELS} if counts.keys() - {None} else None,
        "layer_normalized_entropy": entropy,
    }


def write_heads(results: Sequence[Inspection], path: Path) -> None:
    """Write heads.csv, with one row for each head of each model."""
    with path.open("x", newline="", encoding="utf-8", errors="replace") as file:
        writer = csv.writer(file)
        writer.writerow(["model", *(field.name for field in fields(Head))])
        for result in results:
            for head in result.heads:
                writer.writerow(
                    [result.name, *(f"{v:.6g}" if isinstance(v, float) else v for v in astuple(head))]
                )


def summary_table(results: Sequence[Inspection]) -> Table:
    """Make the terminal's table, with one row for each model."""
    table = _table("Models", ["Model"], ["Tokens", "Loss", "Norm. entropy", "Max logit"])
    table.add_column("Heads")
    for row in map(summarize, results):
        labels = [f"{count} {label}" for label, count in (row["labels"] or {}).items() if count]
        table.add_row(
            Text(row["model"]),
            str(row["tokens"]),
            "–" if row["loss"] is None else format_number(row["loss"], ".3f"),
            format_number(row["normalized_entropy"], ".2f"),
            format_number(row["max_logit"], ",.1f"),
            "\n".join(labels) or "not measured",
        )
    return table


def sharpest_heads_tables(results: Sequence[Inspection]) -> list[Table]:
    """Make a table for each architecture, which follows its sharpest heads through all of its models."""
    families: dict[object, list[Inspection]] = {}
    for result in results:
        shape = tuple((layer, len(heads)) for layer, heads in result.layers.items())
        families.setdefault(shape, []).append(result)
    return [_sharpest_heads_table(family, _MAX_ROWS // len(families)) for family in families.values()]


def _sharpest_heads_table(family: Sequence[Inspection], rows: int) -> Table:
    several, short = len(family) > 1, family[0].short_names
    title = "Sharpest heads" if several else f"Sharpest heads of {family[0].name}"
    table = _table(
        title, ["Layer", "Head", *["Model"] * several, "Label"], ["Norm. entropy", "Max logit", "q-sim."]
    )
    ranked = dict.fromkeys(
        (h.layer, h.head) for h in sorted_by_entropy(h for result in family for h in result.heads)
    )
    for layer, index in list(ranked)[: max(rows // len(family), 3)]:
        for result in family:
            head = result.layers[layer][index]
            table.add_row(
                *((Text(short[layer]), str(index)) if result is family[0] else ("", "")),
                *[Text(result.name)] * several,
                (head.label or "not measured") + ("" if head.stripe_key is None else f" @{head.stripe_key}"),
                format_number(head.normalized_entropy, ".3f"),
                format_number(head.max_logit, ",.1f"),
                format_number(head.q_similarity, ".2f"),
            )
    return table


def describe_findings(results: Sequence[Inspection]) -> list[str]:
    """Say where to look: NaN attention, and the layers whose entropy moved between checkpoints.

    One text cannot give a verdict, since healthy models have sharp heads too.
    """
    lines = [f"{result.name}: {note}" for result in results for note in result.notes]
    means = [(result.name, layer_entropy(result)) for result in results]
    for name, layers in means:
        if broken := [layer for layer, value in layers.items() if not math.isfinite(value)]:
            lines.append(f"{name}: attention is NaN or infinite, first in {broken[0]}.")
    for (earlier, before), (later, after) in pairwise(means):
        if before.keys() != after.keys():
            continue
        moved = [layer for layer in before if abs(after[layer] - before[layer]) >= _NOTABLE_CHANGE]
        if moved:
            most = max(moved, key=lambda layer: abs(after[layer] - before[layer]))
            lines.append(
                f"From {earlier} to {later}, normalised entropy moved by {_NOTABLE_CHANGE} or more "
                f"in {len(moved)} of {len(before)} layers, "
                f"most in {most}: {before[most]:.2f} to {after[most]:.2f}."
            )
    return lines


def _table(title: str, words: list[str], numbers: list[str]) -> Table:
    columns = [Column(header, overflow="fold") for header in words]
    columns += [Column(header.replace(" ", "\n"), justify="right", no_wrap=True) for header in numbers]
    return Table(
        *columns, title=Text(title, "bold"), title_justify="left", box=box.SIMPLE_HEAD, padding=(0, 1, 0, 0)
    )
