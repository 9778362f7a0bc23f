"""The benchmark's models and data. None of them had a part in choosing the limit's constants."""

from dataclasses import replace

from torch import nn

from ..detection.families import TUNING, on_split_text
from ..detection.models import decoder

SEEDS = (11, 12, 13)


def _wide_llama() -> nn.Module:
    return decoder(
        layers=2,
        hidden_size=512,
        intermediate_size=1024,
        head_dim=64,
        num_attention_heads=8,
        num_key_value_heads=4,
    )


SMALL = {
    "llama": on_split_text("llama", 0.004),
    "llama-muon": on_split_text("llama-muon", 0.016),
    "gpt1": on_split_text("gpt1", 0.004),
    "gpt2": on_split_text("gpt2", 0.008, layout=False),
    "encoder-dropout": on_split_text("encoder-dropout", 0.008),
}
COMPARED = ("llama", "gpt1", "gpt2")
"""The families that are also trained with the other methods. Each has no QK-norm, and can be given one."""

LARGE = {
    "llama-5000-steps": replace(on_split_text("llama-long", 0.008), steps=5000),
    "llama-width-512": replace(
        on_split_text("llama", 0.001, batch_size=8), model=_wide_llama, steps=300, warmup=30
    ),
    "distilgpt2": replace(TUNING["distilgpt2"], rates=(0.0002,)),
}
FAMILIES = SMALL | LARGE
