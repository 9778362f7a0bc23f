"""stabilizer bench compress"""

from pathlib import Path
from typing import Annotated

import typer

from stabilizer.cli.options import Out

from .options import Text


def compress(
    model: Annotated[
        str, typer.Option(help="A causal language model: a Hugging Face name or a folder.")
    ] = "HuggingFaceTB/SmolLM2-135M",
    text: Text = None,
    prompt_tokens: Annotated[int, typer.Option(min=128, help="Length of each prompt.")] = 1024,
    passages: Annotated[int, typer.Option(min=1, help="Passages that perplexity is measured on.")] = 12,
    keys: Annotated[int, typer.Option(min=1, max=10_000, help="Pass keys to hide, one a prompt.")] = 20,
    seed: Annotated[int, typer.Option(min=0, help="Fixes the pass keys.")] = 0,
    out: Out = None,
    caches: Annotated[bool, typer.Option(help="Measure KV-cache budgets as well as pruning.")] = True,
) -> None:
    """Measure what KV-cache budgets and layer pruning cost a pretrained model, beside simpler methods."""
    import rich
    import torch

    from stabilizer.cli.output import new_folder, write_summary
    from stabilizer.diagnosis.checkpoints.loading import load_model, load_tokenizer

    from ..data.tokens import python_manual, read_text

    content = python_manual() if text is None else read_text(text, at_least=1, option="--text")
    network, tokenizer = load_model(model, causal=True), load_tokenizer(model)

    # After the loader, which says in one line if transformers is missing.
    from ..benchmarks.compress.report import cache_table, draw, pruning_table
    from ..benchmarks.compress.run import prepare, run

    words = content.numpy().tobytes().decode(errors="replace")
    work = prepare(
        network, tokenizer, words, prompt_tokens=prompt_tokens, passages=passages, keys=keys, seed=seed
    )
    folder = new_folder(out, name="bench-compress")
    summary = {
        "model": Path(model).resolve().name if Path(model).exists() else model,
        "text": "the Python manual" if text is None else text.name,
        "seed": seed,
        **run(network.to("cuda" if torch.cuda.is_available() else "cpu"), work, caches=caches),
    }
    write_summary(folder / "summary.json", summary)
    rich.print(*[cache_table(summary), ""] * caches, pruning_table(summary))
    if caches:
        draw(summary, folder / "compress.png")
        print(f"Figure:  {folder / 'compress.png'}")
    print(f"Summary: {folder / 'summary.json'}")
