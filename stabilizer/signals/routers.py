"""How evenly each router of a mixture of experts spreads the tokens over its experts.

A mixture is a module with a child called ``experts``. Its load is read from the best source that the step
shows: the chosen experts' numbers, then how many tokens each expert got, then the router's logits.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from .._torch import tree_leaves
from ..distributed import local_shard
from ..module_names import all_names
from .signal import Key, Signal

_EXPERTS = re.compile(r"(routed_|local_)?experts")
_ROUTER = re.compile(r"(\w+_)?(router|gate|gating)(_\w+)?")
_EXPERT_COUNTS = ("num_experts", "n_routed_experts", "num_local_experts", "n_experts")
_TOP_K = ("top_k", "topk", "num_experts_per_tok", "num_experts_per_token", "n_activated_experts", "k")


@dataclass(eq=False)
class _Mixture:
    """One mixture of experts, and what this step has shown of its load."""

    name: str  # the router's
    owner: nn.Module
    router: nn.Module
    experts: nn.Module
    size: int
    tokens: int = 0
    rows: list[int] = field(default_factory=list)  # with which each expert of a list was called
    loads: dict[str, Tensor] = field(default_factory=dict)  # [experts + 1], the last being the tokens

    def add_choices(self, source: str, values: Any) -> None:
        """Count the first tensor among ``values`` that can be the experts' numbers [tokens, k]."""
        for leaf in _tensors(values):
            if leaf.dtype in (torch.int32, torch.int64) and leaf.ndim > 1 and leaf.shape[-1] < self.size:
                chosen = leaf.flatten().long()
                # Some models send a dropped token to an expert beyond the last, or to -1.
                places = chosen.where((chosen >= 0) & (chosen < self.size), self.size)
                load = torch.zeros(self.size + 1, dtype=torch.long, device=chosen.device)
                load.scatter_add_(0, places, torch.ones_like(places))[-1:].fill_(leaf.shape[:-1].numel())
                self.loads[source] = self.loads.get(source, 0) + load
                return

    def add_logits(self, values: Any) -> None:
        """Count the top k of a plain linear router. A bias or groups in the mixture would choose others."""
        k = _number(_TOP_K, self.owner, self.router)
        own = [*self.owner.parameters(recurse=False), *self.owner.buffers(recurse=False)]
        is_plain = (
            isinstance(self.router, nn.Linear) and not own and (_number(("n_group",), self.owner) or 1) == 1
        )
        logits = next((leaf for leaf in _tensors(values) if leaf.shape[-1:] == (self.size,)), None)
        if logits is not None:
            self.tokens += logits.shape[:-1].numel()
            if is_plain and k and k < self.size and logits.is_floating_point():
                self.add_choices("logits", logits.reshape(-1, self.size).topk(k).indices)

    def load(self) -> Tensor | None:
        if (chosen := self.loads.get("experts", self.loads.get("router"))) is not None:
            return chosen
        # Experts that all get as many rows have run on every token, or on a buffer of a fixed size.
        if len(set(self.rows)) > 1 and self.tokens:
            device = local_shard(next(self.experts.parameters())).device
            return torch.tensor([*self.rows, self.tokens], device="cpu").to(device, non_blocking=True)
        return self.loads.get("logits")


class RouterLoad(Signal):
    """The entropy of the loads over its maximum, the busiest expert's share, and the spread.

    The spread is that entropy on a scale from 0, where every token goes to the same k experts, to 1.
    """

    names = ("router_entropy", "router_max_load", "router_spread")

    def before_step(self) -> None:
        self._mixtures = list(_find_mixtures(self.model))
        self._parts: dict[int, list[tuple[_Mixture, int | None]]] = defaultdict(list)
        self._modules = []
        for mixture in self._mixtures:
            listed = list(mixture.experts.children()) if _is_list(mixture.experts) else []
            mixture.rows = [0] * len(listed)
            for number, module in [(None, mixture.router), (None, mixture.experts), *enumerate(listed)]:
                self._parts[id(module)].append((mixture, number))
                self._modules.append(module)

    def modules(self) -> Iterable[nn.Module]:
        return self._modules

    def after_forward(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any
    ) -> None:
        for mixture, number in self._parts[id(module)]:
            if number is not None:
                mixture.rows[number] += next((x.shape[:-1].numel() for x in _tensors((args, kwargs))), 0)
            elif module is mixture.experts:
                mixture.add_choices("experts", (args, kwargs))
            else:
                mixture.add_choices("router", output)
                mixture.add_logits(output)

    def sums(self) -> Mapping[Key, Tensor]:
        mixtures, self._mixtures = getattr(self, "_mixtures", []), []
        return {(one.name,): load for one in mixtures if (load := one.load()) is not None}

    def values(self, sums: Mapping[Key, list[float]]) -> dict[str, dict[str, float]]:
        found: dict[str, dict[str, float]] = defaultdict(dict)
        for (name,), (*loads, tokens) in sums.items():
            if not (total := sum(loads)):
                continue
            entropy = sum(load / total * math.log(total / load) for load in loads if load)
            least, most = math.log(max(total / tokens, 1)), math.log(len(loads))
            found["router_entropy"][name] = entropy / most
            found["router_max_load"][name] = max(loads) / total
            if least < most and total >= 4 * len(loads):  # Fewer tokens could not spread out.
                found["router_spread"][name] = max(entropy - least, 0) / (most - least)
        return dict(found)


def _find_mixtures(model: nn.Module) -> Iterable[_Mixture]:
    names = all_names(model)[0]
    for owner in model.modules():
        children = dict(owner.named_children())
        experts = next((child for name, child in children.items() if _EXPERTS.fullmatch(name)), None)
        routers = [
            child for name, child in children.items() if _ROUTER.fullmatch(name) and "shared" not in name
        ]
        if experts is None or not routers:
            continue
        size = _number(_EXPERT_COUNTS, routers[0], experts, owner) or getattr(routers[0], "out_features", 0)
        if _is_list(experts):
            if size not in (0, held := len(list(experts.children()))):  # the others are on other ranks
                continue
            size = held
        if size > 1:
            yield _Mixture(names[id(routers[0])], owner, routers[0], experts, size)


def _is_list(experts: nn.Module) -> bool:
    return isinstance(experts, nn.ModuleList | nn.ModuleDict)


def _number(names: tuple[str, ...], *modules: nn.Module) -> int | None:
    values = (vars(module).get(name) for module in modules for name in names)
    return next((value for value in values if type(value) is int), None)


def _tensors(values: Any) -> Iterable[Tensor]:
    return (
        local_shard(leaf) for leaf in tree_leaves(values) if isinstance(leaf, Tensor) and not leaf.is_nested
    )
