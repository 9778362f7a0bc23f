"""Where the recipes run, and in what precision."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import lightning
import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.utilities import rank_zero_only
from torch.overrides import TorchFunctionMode

from stabilizer.errors import InputError

from .console import quiet_libraries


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

    def check(self) -> None:
        """Raise what Lightning would, in one line and before anything is trained or written."""
        if any(start in self.strategy for start in ("spawn", "fork", "notebook")):
            raise InputError(
                f"--strategy {self.strategy} trains copies whose losses never come back. Use --strategy ddp."
            )
        try:
            with quiet_libraries(show_warnings=False):
                lightning.Trainer(**self.trainer_arguments(), barebones=True)
        except (MisconfigurationException, ValueError, TypeError, ImportError) as error:
            reason = " ".join(str(error).split())
            raise InputError(
                f"Change --devices {self.devices} or --strategy {self.strategy}: {reason}"
            ) from error

    def describe(self) -> dict[str, Any]:
        device = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
        return {**self.trainer_arguments(), "accelerator": device, "torch": str(torch.__version__)}


def is_first_rank() -> bool:
    """Tell whether this is the process that prints and writes. With several, each runs the whole command."""
    return bool(getattr(rank_zero_only, "rank", 0) == 0)


@contextmanager
def cpu_settings() -> Iterator[None]:
    """Make CPU steps faster for tiny models, within the block.

    Collapsed attention is full of denormal probabilities, which many CPUs handle slowly, and at these sizes
    oneDNN's set-up for each GELU costs more than its kernel saves.
    """
    torch.set_flush_denormal(True)
    try:
        with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
            yield
    finally:
        torch.set_flush_denormal(False)


class Bf16MatmulInFp32(TorchFunctionMode):
    """Multiplies bf16 matrices, such as Muon's, in fp32 and then rounds. Many CPUs are far faster so."""

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func.__name__ in ("matmul", "__matmul__", "addmm") and args[0].dtype == torch.bfloat16:
            return func(*(matrix.float() for matrix in args), **kwargs or {}).bfloat16()
        return func(*args, **kwargs or {})
