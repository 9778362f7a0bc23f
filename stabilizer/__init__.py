"""See attention entropy collapse in any transformer, early, and fix it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .capture import observe_attention
from .measuring import measure
from .monitor import AttentionMonitor
from .records import CollapseError, Event, LayerStats
from .reparam import decay_groups, merge_reparam, sigma_reparam
from .stats.formulas import entropy_bound

if TYPE_CHECKING:
    from . import compress as compress
    from . import heads as heads
    from . import temperature as temperature
    from .diagnosis import diagnose
    from .integrations.huggingface import EntropyTrainerCallback as EntropyTrainerCallback
    from .integrations.lightning import EntropyCallback
    from .metrics import AttentionEntropy, QuerySimilarity
    from .temperature import attention_temperature

# These load on first use: most bring in Lightning, TensorBoard, torchmetrics or transformers.
_LAZY = {
    "AttentionEntropy": ".metrics",
    "EntropyCallback": ".integrations.lightning",
    "EntropyTrainerCallback": ".integrations.huggingface",
    "QuerySimilarity": ".metrics",
    "attention_temperature": ".temperature",
    "diagnose": ".diagnosis",
}
_NAMESPACES = ("compress", "heads", "temperature")

# What needs an optional extra is left out, so that a star import always works.
__all__ = [
    "AttentionEntropy",
    "AttentionMonitor",
    "CollapseError",
    "EntropyCallback",
    "Event",
    "LayerStats",
    "QuerySimilarity",
    "attention_temperature",
    "decay_groups",
    "diagnose",
    "entropy_bound",
    "measure",
    "merge_reparam",
    "observe_attention",
    "sigma_reparam",
]


def __getattr__(name: str) -> Any:
    if name in _NAMESPACES:
        return import_module(f".{name}", __name__)
    if name in _LAZY:
        return getattr(import_module(_LAZY[name], __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
