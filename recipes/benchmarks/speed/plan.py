"""The sizes that the benchmark runs at, and how long it spends on each."""

from dataclasses import dataclass, replace

import torch

from ...model import Architecture

HEAD_SIZE = 64


@dataclass(frozen=True, kw_only=True)
class Plan:
    device: str = "cpu"
    heads: int = 12
    layers: int = 1  # with no depth to spread them over, fixed costs weigh the most
    sequences: int = 1
    train_lengths: tuple[int, int] = (512, 2048)
    measure_lengths: tuple[int, ...] = (1024, 4096, 10240, 16384)
    whole_matrix_up_to: int = 4096
    memory_lengths: tuple[int, ...] = (3277, 32768)
    count_layers: tuple[int, ...] = (12, 80)
    count_widths: tuple[int, ...] = (256, 4096)
    count_batch: tuple[int, int] = (8, 1024)
    reparam_widths: tuple[int, ...] = (384, 768, 1024)
    reparam_batch: tuple[int, int] = (4, 128)
    limit_batch: tuple[int, int] = (32, 128)
    seconds: float = 20.0  # of rounds for one case, more or less
    least_rounds: int = 3

    def architecture(self, *, layers: int, width: int | None = None) -> Architecture:
        width = width or self.heads * HEAD_SIZE
        return Architecture(layers=layers, width=width, heads=width // HEAD_SIZE)

    @property
    def dtype(self) -> torch.dtype:
        bf16 = self.device == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if bf16 else torch.float32


def choose_plan(*, quick: bool) -> Plan:
    """Return the full sizes, or with ``quick`` some that only show that everything runs."""
    plan = Plan(device="cuda", layers=4, sequences=4, seconds=5.0) if torch.cuda.is_available() else Plan()
    if not quick:
        return plan
    return replace(
        plan,
        heads=1,
        layers=1,
        sequences=1,
        train_lengths=(16, 320),
        measure_lengths=(256,),
        memory_lengths=(512,),
        count_layers=(1,),
        count_widths=(64,),
        count_batch=(2, 512),
        reparam_widths=(64,),
        reparam_batch=(2, 16),
        limit_batch=(2, 16),
        seconds=0.0,
        least_rounds=2,
    )
