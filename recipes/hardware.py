"""Where the recipes run, and in what precision."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """CUDA in bf16 when there is a GPU, else the CPU in fp32. The fields are Lightning's arguments."""

    devices: int | str = 1
    strategy: str = "auto"

    def trainer_arguments(self) -> dict[str, Any]:
        cuda = torch.cuda.is_available()
        bf16 = cuda and torch.cuda.is_bf16_supported(including_emulation=False)
        return {
            "accelerator": "cuda" if cuda else "cpu",
            "precision": "bf16-mixed" if bf16 else "32-true",
            "devices": self.devices,
            "strategy": self.strategy,
        }


@contextmanager
def cpu_settings() -> Iterator[None]:
    """Faster CPU steps for tiny models.

    Collapsed attention is full of denormal probabilities, which many CPUs handle slowly, and at these
    sizes oneDNN's set-up for each GELU costs more than its kernel saves.
    """
    torch.set_flush_denormal(True)
    try:
        with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
            yield
    finally:
        torch.set_flush_denormal(False)
