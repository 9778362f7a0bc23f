"""QK-clip's place in a run: probing each layer when it is first seen, and clipping after a sampled step.

All ranks have the same max logits. They also agree on the layers that one of them cannot clip, so that
replicas stay alike.
"""

import logging
from collections import defaultdict
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..capture.listeners import explain
from ..capture.names import all_names
from ..capture.rerun import differentiating, rerun
from ..dtensors import reshard
from ..head_rows import find_rows, has_matrices
from ..optimizers import innermost
from ..ranks import is_first_rank, union
from ..records import Sample
from ..remedies.qk_clip import Rows, scale_heads
from ..remedies.runs import Run
from ..report.console import Warnings, say
from ..report.scalars import label
from .placement import Placement

_NOT_YET = ""  # this rank has not run the layer, as under LayerDrop
_NO_HOST = "it has no weights, or runs in compiled or replicated code that cannot be run a second time"


class Clipping:
    def __init__(self, limit: float, placement: Placement, run: Run, warnings: Warnings) -> None:
        own = set(map(id, run.model.parameters()))
        held = {id(p) for one in run.optimizers for group in one.param_groups for p in group["params"]}
        if run.flat or (held and held.isdisjoint(own)):
            raise ValueError(
                "qk_clip cannot reach this run's weights, as the optimizer trains flat pieces or copies of "
                "them, like FSDP1 and DeepSpeed. Shard with fully_shard, or leave qk_clip out."
            )
        self._limit, self._placement, self._run, self._warnings = limit, placement, run, warnings
        self._found: dict[str, tuple[int, list[Rows]] | str] = {}  # heads and rows, or why there are none
        self._pending: dict[str, nn.Module] = {}  # seen, and waiting for the module with their weights to end
        self._introduced: set[str] = set()
        self._modules: dict[str, nn.Module] = {}

    def notice(self, layer: str) -> None:
        if layer not in self._found and (module := self._module(layer)) is not None:
            self._pending[layer] = module

    def leave(self, host: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """As each module's forward ends, while FSDP still has its weights gathered."""
        if not self._pending or torch.is_inference_mode_enabled() or not has_matrices(host):
            return
        inside = set(map(id, host.modules()))
        for layer in [layer for layer, module in self._pending.items() if id(module) in inside]:
            attend = partial(
                rerun, host, args, kwargs, self._pending.pop(layer), "".join(layer.partition("/")[1:])
            )
            try:
                with differentiating():
                    self._found[layer] = find_rows(host, attend, split=self._placement.share(layer).of > 1)
            except Exception as error:
                self._found[layer] = explain(error)

    def after_sample(self, sample: Sample) -> Sample:
        """Clip, and return the sample with the count. Raises if the first has no layer to clip."""
        first, declined = not self._introduced, dict[str, str]()
        with self._warnings.guard("clip the heads"):
            factors = {name: self._factors(stats.max_logit) for name, stats in sample.layers.items()}
            over = {name: by_head for name, by_head in factors.items() if by_head is not None}
            blocked = self._agree(
                [n for n in sample.layers if n in over or n not in self._introduced], sample
            )
            declined = {name: why for name, why in blocked.items() if why != _NOT_YET}
            self._introduced |= set(sample.layers)
            count = self._clip({name: by_head for name, by_head in over.items() if name not in blocked})
            sample = replace(sample, clipped_heads=count)
        clipped = len(sample.layers) - len(declined)
        if first and declined and not clipped:
            self._introduced.clear()
            raise ValueError(
                f"qk_clip has no layer to act on. {' '.join(_told(declined))} Leave qk_clip out."
            )
        if first and clipped and is_first_rank():
            say(f"QK-clip acts on {clipped} of {len(sample.layers)} attention layers.", logging.INFO)
        untold = {name: why for name, why in declined.items() if self._warnings.first_time(f"clip {name}")}
        for message in _told(untold):
            self._warnings.warn(message, key=message)
        return sample

    def _agree(self, layers: list[str], sample: Sample) -> dict[str, str]:
        """Those that some rank cannot clip now, and why. A sample with none to ask about costs no traffic."""
        if not layers:
            return {}
        reshard(self._run.model)
        own = [(layer, why) for layer in layers if (why := self._obstacle(layer, sample)) is not None]
        return dict(sorted(union(own), key=lambda pair: pair[1] != _NOT_YET))

    def _clip(self, factors: dict[str, Tensor]) -> int:
        """Returns how many heads were clipped, on all ranks together."""
        own = []
        for layer, by_head in factors.items():
            if isinstance(found := self._found.get(layer), tuple):  # else it is another stage's
                heads, rows = found
                first = 0 if heads == len(by_head) else heads * self._placement.share(layer).number
                own.append((rows, by_head[first : first + heads]))
        if own:
            scale_heads(own, [innermost(optimizer) for optimizer in self._run.optimizers])
        return sum(int((by_head < 1).sum()) for by_head in factors.values())

    def _factors(self, logits: Tensor | None) -> Tensor | None:
        """No factor helps a head that is NaN or infinite."""
        if logits is None or not (over := (logits > self._limit) & logits.isfinite()).any():
            return None
        return torch.where(over, self._limit / logits.double(), 1)

    def _obstacle(self, layer: str, sample: Sample) -> str | None:
        if sample.layers[layer].max_logit is None:
            return "it is not measured"
        if self._module(layer) is None:
            return None
        found = self._found.get(layer, _NO_HOST if layer in self._pending else _NOT_YET)
        if isinstance(found, str):
            return found
        return None if all(rows.weight.requires_grad for rows in found[1]) else "its weights are frozen"

    def _module(self, layer: str) -> nn.Module | None:
        if (name := layer.partition("/")[0]) not in self._modules:
            names = all_names(model := self._run.model)[0]
            self._modules = {names[id(module)]: module for module in model.modules()}  # the innermost wins
        return self._modules.get(name)


def _told(declined: dict[str, str]) -> list[str]:
    """One sentence for each reason."""
    by_reason = defaultdict(list)
    for layer, reason in declined.items():
        by_reason[reason].append(label(layer))
    return [
        f"stabilizer cannot clip {first!r}{f' and {len(rest)} more' * bool(rest)}: {reason}."
        for reason, (first, *rest) in by_reason.items()
    ]
