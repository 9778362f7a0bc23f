"""The benchmark's summary as two tables and a figure."""

from pathlib import Path
from typing import Any

from rich.table import Table

from stabilizer.diagnosis.style import BLUE, GREEN, GREY, ORANGE, figure

from .caches import EQUAL, RECENT, SIMILARITY
from .layers import COMBINED, EVEN, INFLUENCE

_STYLES: tuple[dict[str, Any], ...] = (
    {"color": BLUE, "marker": "o"},
    {"color": ORANGE, "marker": "x", "linestyle": "--"},
    {"color": GREEN, "marker": "s", "markersize": 4},
)


def cache_table(summary: dict[str, Any]) -> Table:
    table = Table(
        *("Method", "Kept", "MB", "Perplexity", "vs full, %", "vs equal, %", "Keys"),
        title=f"KV cache after {summary['prompt_tokens']:,} tokens",
        caption=f"{summary['passages']} passages and {summary['keys']} pass keys; ± one standard error",
        box=None,
    )
    for index, row in enumerate(summary["caches"]):
        table.add_row(
            row["method"],
            str(row["tokens"]),
            f"{row['bytes'] / 1e6:.1f}",
            f"{row['perplexity']:.2f}",
            _percent(row["against_full"]) if index else "",
            _percent(row["against_equal"]) if row["against_equal"] else "",
            str(row["keys_found"]),
        )
    return table


def pruning_table(summary: dict[str, Any]) -> Table:
    table = Table("Method", "Layers removed", "Perplexity", "vs influence, %", title="Pruning", box=None)
    for row in summary["pruning"]["rows"]:
        against = _percent(row["against_influence"]) if row["method"] == COMBINED else ""
        table.add_row(row["method"], " ".join(map(str, row["removed"])), f"{row['perplexity']:.2f}", against)
    return table


def _percent(found: dict[str, Any]) -> str:
    error = found["standard_error"]
    return f"{100 * found['change']:+.1f}" + ("" if error is None else f" ± {100 * error:.1f}")


def draw(summary: dict[str, Any], path: Path) -> None:
    full, *shrunk = summary["caches"]
    unpruned, *pruned = summary["pruning"]["rows"]
    with figure(path, width=12, height=3.7) as drawing:
        text, keys, layers = drawing.subplots(1, 3)
        for method, style in zip((SIMILARITY, EQUAL, RECENT), _STYLES, strict=True):
            rows = [row for row in shrunk if row["method"] == method]
            tokens = [row["tokens"] for row in rows]
            text.plot(tokens, [row["perplexity"] for row in rows], label=method, **style)
            keys.plot(tokens, [row["keys_found"] for row in rows], **style)
        for axes, field in ((text, "perplexity"), (keys, "keys_found")):
            axes.axhline(full[field], color=GREY, linewidth=1, label=f"full cache ({full['tokens']:,})")
            axes.set_xscale("log", base=2)
            axes.set_xticks(tokens, map(str, tokens))
            axes.set_xlabel("Mean tokens kept per layer")
        text.set_title("Perplexity of the continuation")
        text.legend()
        keys.set(title=f"Pass keys found, of {summary['keys']}", ylim=(0, 1.05 * summary["keys"]))

        for method, style in zip((COMBINED, INFLUENCE, EVEN), _STYLES, strict=True):
            rows = [unpruned, *(row for row in pruned if row["method"] == method)]
            counts = [len(row["removed"]) for row in rows]
            layers.plot(counts, [row["perplexity"] for row in rows], label=method, **style)
        layers.set(title="Perplexity after pruning", xlabel="Layers removed", xticks=counts, ylim=(0, None))
        layers.legend()
