"""QK-clip's place in a run: probing the layers, and clipping after a sampled step.

A layer is probed when it is first seen. One batch may not use all of its weights, so it is probed again after
it has been above the limit 1, 2, 4, ... times, and what is found adds up. All ranks have the same max logits.
They clip a layer only if they have all found the same weights, so that replicas stay alike.
"""

import logging
import zlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from math import inf
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..capture import failure_reason, replaying_layer
from ..distributed import Placement, all_gather_unique, all_reduce_max, flat_stack, is_first_rank, reshard
from ..loggers.console import Warnings, log_message
from ..loggers.scalars import logged_name
from ..module_names import all_names
from ..records import Sample
from .head_rows import Inconclusive, SharedQueries, find_rows
from .scaling import Rows, Trainers, scale_heads

_NOT_YET = ""  # this rank has not run the layer, as under LayerDrop
_AGAIN = ", so it will be probed again"
_NO_HOST = "it has no weights, or runs in compiled or replicated code that cannot be run a second time"
_UNLIKE = f"the ranks' batches have used different weights of it{_AGAIN}"


@dataclass
class _Layer:
    """What this rank knows of one."""

    attention: nn.Module
    host: nn.Module | None  # the nearest module around it that has a matrix
    heads: int = 0
    rows: dict[str, Rows] = field(default_factory=dict)  # by the weight's name
    spares_keys: bool = False  # they serve more than its logits
    reason: str = _NO_HOST  # why there are no rows
    due: bool = True  # for a probe


class Clipping:
    def __init__(
        self, limit: float, placement: Placement, optimizers: Sequence[Optimizer], warnings: Warnings
    ) -> None:
        model = placement.model
        own = set(map(id, model.parameters()))
        held = {id(p) for one in optimizers for group in one.param_groups for p in group["params"]}
        if flat_stack(model, optimizers) or (held and held.isdisjoint(own)):
            raise ValueError(
                "qk_clip cannot reach this run's weights, as the optimizer trains flat pieces or copies of "
                "them, like FSDP1 and DeepSpeed. Shard with fully_shard, or leave qk_clip out."
            )
        self._limit, self._placement, self._model, self._warnings = limit, placement, model, warnings
        self._trainers = Trainers(model, optimizers)
        self._layers: dict[str, _Layer] = {}
        self._waiting: dict[str, _Layer] = {}  # they have attended, and their host has not ended yet
        self._introduced: set[str] = set()
        self._times_over = Counter[str]()
        self._names: dict[int, str] = {}
        self._modules: dict[str, nn.Module] = {}

    def notice(self, name: str) -> None:
        if name not in self._layers and (attention := self._module(name)) is not None:
            self._layers[name] = _Layer(attention, self._host(name.partition("/")[0]))
        if name in self._layers and self._layers[name].due:
            self._waiting[name] = self._layers[name]

    def leave(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """As each module's forward ends, while FSDP still has its weights gathered."""
        for name in [name for name, layer in self._waiting.items() if layer.host is module]:
            layer = self._waiting.pop(name)
            if torch.is_inference_mode_enabled():
                layer.reason = f"it ran in inference mode{_AGAIN}"
                continue
            layer.due = False
            call = module, args, kwargs, layer.attention, "".join(name.partition("/")[1:])
            try:
                with replaying_layer(*call) as replay:
                    found = find_rows(
                        replay,
                        split=self._placement.share(name).of > 1,
                        shared=_weights_outside(self._model, module),
                        spare_keys=layer.spares_keys,
                    )
            except Exception as error:
                layer.reason = failure_reason(error).rstrip(".") + _AGAIN * isinstance(error, Inconclusive)
                layer.due = isinstance(error, Inconclusive)  # the monitor may pass over such a sample
                if isinstance(error, SharedQueries):
                    layer.rows.clear()
                continue
            if found.spares_keys != layer.spares_keys:  # what was found before has the wrong powers
                layer.rows.clear()
            layer.heads, layer.spares_keys = found.heads, found.spares_keys
            layer.rows |= {f"{self._names[id(r.module)]}.{r.name}".lstrip("."): r for r in found.rows}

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
            self._plan_probes(over, again=[name for name, why in declined.items() if why.endswith(_AGAIN)])
            count = self._clip({name: by_head for name, by_head in over.items() if name not in blocked})
            sample = replace(sample, clipped_heads=count)
        hopeful = len(sample.layers) - sum(not why.endswith(_AGAIN) for why in declined.values())
        if first and declined and not hopeful:
            self._introduced.clear()
            why = " ".join(_told(declined))
            raise ValueError(f"qk_clip has no layer to act on. {why} Change that, or leave qk_clip out.")
        if first and sample.layers and is_first_rank():
            clipped = len(sample.layers) - len(declined)
            log_message(f"QK-clip acts on {clipped} of {len(sample.layers)} attention layers.", logging.INFO)
        untold = {name: why for name, why in declined.items() if self._warnings.first_time(f"{name}: {why}")}
        for message in _told(untold):
            self._warnings.warn(message, key=message)
        return sample

    def _factors(self, logits: Tensor | None) -> Tensor | None:
        """[heads], if any is below 1. No factor helps a head that is NaN or infinite."""
        if logits is None or not (over := (logits > self._limit) & logits.isfinite()).any():
            return None
        return torch.where(over, self._limit / logits.double(), 1)

    def _agree(self, names: list[str], sample: Sample) -> dict[str, str]:
        """Those that some rank cannot clip now, and why. A sample with none to ask about costs no traffic."""
        if not names:
            return {}
        reshard(self._model)
        own = [(name, why) for name in names if (why := self._obstacle(name, sample)) is not None]
        blocked = dict(sorted(all_gather_unique(own), key=lambda pair: pair[1] != _NOT_YET))
        found = {name: (sorted(layer.rows), layer.spares_keys) for name, layer in self._layers.items()}
        digests = {name: zlib.crc32(repr(one).encode()) for name, one in found.items()}
        ends = all_reduce_max(
            [sign * digests[n] if n in digests else -inf for n in names for sign in (1, -1)]
        )
        return {name: _UNLIKE for i, name in enumerate(names) if ends[2 * i] > -ends[2 * i + 1]} | blocked

    def _obstacle(self, name: str, sample: Sample) -> str | None:
        if sample.layers[name].max_logit is None:
            return "it is not measured"
        if (layer := self._layers.get(name)) is None:
            return None if self._module(name) is None else _NOT_YET  # None on another stage of a pipeline
        if not layer.rows:
            return layer.reason
        for key, rows in layer.rows.items():
            if not rows.weight.requires_grad:
                return f"its {key.removeprefix(f'{name}.')} is frozen"
        if self._trainers.has_master([rows.weight for rows in layer.rows.values()]):
            return "an optimizer trains a master copy of its weights, which would undo a clip"
        return None

    def _plan_probes(self, over: dict[str, Tensor], *, again: list[str]) -> None:
        self._waiting.clear()
        self._times_over.update(over.keys())
        for name in [*again, *(name for name in over if self._times_over[name].bit_count() == 1)]:
            if name in self._layers:
                self._layers[name].due = True

    def _clip(self, factors: dict[str, Tensor]) -> int:
        """Returns how many heads were clipped, on all ranks together."""
        own = []
        for name, by_head in factors.items():
            if (layer := self._layers.get(name)) is not None:
                first = 0 if layer.heads == len(by_head) else layer.heads * self._placement.share(name).number
                own.append((list(layer.rows.values()), by_head[first : first + layer.heads]))
        if own:
            scale_heads(own, self._trainers.of([rows.weight for found, _ in own for rows in found]))
        return sum(int((by_head < 1).sum()) for by_head in factors.values())

    def _module(self, name: str) -> nn.Module | None:
        if (name := name.partition("/")[0]) not in self._modules:
            self._names = all_names(model := self._model)[0]
            self._modules = {
                self._names[id(module)]: module for module in model.modules()
            }  # the innermost wins
        return self._modules.get(name)

    def _host(self, name: str) -> nn.Module | None:
        module = self._modules.get(name)
        is_callable = module is not None and type(module).forward is not nn.Module.forward
        if module is not None and is_callable and any(weight.ndim > 1 for weight in module.parameters()):
            return module
        return self._host(name.rpartition(".")[0]) if name else None


def _weights_outside(model: nn.Module, host: nn.Module) -> set[int]:
    """The ids of the weights that can be reached from the model without going through ``host``."""
    weights, seen, pending = set[int](), {id(host)}, [model]
    while pending:
        if id(module := pending.pop()) not in seen:
            seen.add(id(module))
            weights.update(map(id, module.parameters(recurse=False)))
            pending += module.children()
    return weights


def _told(declined: dict[str, str]) -> list[str]:
    """One sentence for each reason."""
    by_reason = defaultdict(list)
    for layer, reason in declined.items():
        by_reason[reason].append(logged_name(layer))
    return [
        f"stabilizer cannot clip {first!r}{f' and {len(rest)} more' * bool(rest)}: {reason}."
        for reason, (first, *rest) in by_reason.items()
    ]
