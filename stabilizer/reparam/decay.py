"""Parameter groups that keep weight decay off γ."""

from typing import Any

from torch import nn


def decay_groups(model: nn.Module, *, weight_decay: float) -> list[dict[str, Any]]:
    """Optimizer groups that decay the matrices, and leave γ, biases and normalisation gains alone.

    Decay cannot shrink a wrapped layer through W, whose scale is divided out. Through γ it can.

    >>> [len(group["params"]) for group in decay_groups(nn.Linear(8, 4), weight_decay=0.1)]
    [1, 1]
    """
    if isinstance(weight_decay, bool) or not 0 <= weight_decay < float("inf"):
        raise ValueError(f"weight_decay must be zero or a positive number, not {weight_decay!r}.")
    if any(type(module).__name__ == "FullyShardedDataParallel" for module in model.modules()):
        raise ValueError(
            "FSDP1 has flattened the parameters, so matrices cannot be told from gains. Use fully_shard, or "
            "use_orig_params=True and a group of your own for the names that end in '_gamma'."
        )
    trained = [p for p in model.parameters() if p.requires_grad]
    return [
        {"params": [p for p in trained if p.ndim >= 2], "weight_decay": weight_decay},
        {"params": [p for p in trained if p.ndim < 2], "weight_decay": 0.0},
    ]
