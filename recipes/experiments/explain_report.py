"""The figures of ``stabilizer explain``."""

import math
from pathlib import Path
from typing import Any

from stabilizer.diagnosis import style


def draw_entropy(summary: dict[str, Any], path: Path) -> None:
    temperature, size, length = (summary[name] for name in ("temperature", "head_size", "length"))
    panels = [
        (
            "Temperature",
            "One row of 8 logits",
            temperature,
            {"entropy": "measured"},
            len(temperature["logits"]),
        ),
        (
            "Head size d",
            f"{size['keys']} random keys",
            size,
            {"scaled": "with 1/√d", "unscaled": "without"},
            size["keys"],
        ),
        ("Sequence length", "Random keys, with 1/√d", length, {"entropy": "measured"}, None),
    ]
    with style.figure(path, width=11, height=3.6) as figure:
        for axes, (across, title, results, curves, keys) in zip(figure.subplots(1, 3), panels, strict=True):
            values = results["values"]
            for name, label in curves.items():
                axes.plot(values, results[name], "o-", ms=4, label=label)
            uniform = [math.log(keys or value) for value in values]
            axes.plot(values, uniform, ":", color=style.GREY, label="uniform: ln(keys)")
            axes.set(title=title, xlabel=across, ylabel="Entropy (nats)", xscale="log", ylim=(0, None))
            ticks = values if len(values) < 8 else values[1::2]
            axes.set_xticks(ticks, [f"{value:g}" for value in ticks])
            axes.minorticks_off()
            axes.legend()


def draw_copy(copy: dict[str, Any], path: Path) -> None:
    entropy, spans = copy["normalized_entropy"], copy["span_by_position"]
    with style.figure(path, width=11, height=3.8) as figure:
        figure.suptitle(f"A GPT that copies the token {copy['back']} back: accuracy {copy['accuracy']:.1%}")
        grid, curves = figure.subplots(1, 2)
        image = grid.imshow(entropy, cmap="viridis", vmin=0, vmax=1, aspect="auto")
        figure.colorbar(image, ax=grid, label="Normalised entropy")
        grid.set(xlabel="Head", ylabel="Layer", xticks=range(len(entropy[0])), yticks=range(len(entropy)))
        grid.grid(False)
        for layer, colour in enumerate(style.layer_colours(len(entropy))):
            for head, value in enumerate(entropy[layer]):
                ink = "white" if value < 0.6 else "black"
                grid.text(head, layer, f"{value:.2f}", color=ink, ha="center", va="center")
                curves.plot(
                    spans[layer][head], color=colour, label=None if head else f"layer {layer}'s heads"
                )
        curves.plot(range(1, len(spans[0][0]) + 1), ":", color=style.GREY, label="every visible key")
        curves.set(xlabel="Query position", ylabel="Effective span (keys)", ylim=(0, None))
        curves.legend()
