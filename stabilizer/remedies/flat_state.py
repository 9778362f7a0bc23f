"""Runs whose optimizer sees only flat pieces of the weights: FSDP1, and DeepSpeed's ZeRO.

A snapshot holds this rank's pieces. A repair has the stack gather one layer or unit at a time. σReparam needs
the matrices on every step, so it does not run here.
"""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from ..distributed import FlatStack, flat_stack, is_managed_by_fsdp1, raise_on_all_ranks, zero_optimizer
from ..optimizers import innermost
from .training_state import Result, State, Stateful, TrainingState
from .weight_bounds import Weights, own_weights


def training_state_of(
    model: nn.Module, optimizers: Sequence[Optimizer], others: Mapping[str, Stateful], *, split: bool
) -> TrainingState:
    kinds = {None: TrainingState, FlatStack.FSDP1: _Fsdp1State, FlatStack.DEEPSPEED: _DeepSpeedState}
    kind = kinds[flat_stack(model, optimizers)]
    return kind(model, optimizers, others, split)


class _Fsdp1State(TrainingState):
    is_flat = True

    def unsupported_reason(self) -> str | None:
        inside = {id(module) for unit in filter(_is_unit, self.model.modules()) for module in unit.modules()}
        if any(is_managed_by_fsdp1(module) and id(module) not in inside for module in self.model.modules()):
            return "the monitor was given a module inside FullyShardedDataParallel, and not the wrapper"
        return super().unsupported_reason()

    def for_weights(self, act: Callable[[Weights], Result], *, write: bool) -> list[Result]:
        numbers, results = {id(module): i for i, module in enumerate(self.model.modules())}, []
        units: list[Any] = list(filter(_is_unit, self.model.modules()))  # the root first, as FSDP needs
        for unit in units:
            with raise_on_all_ranks():
                modules = [(numbers[id(module)], module) for module in _below(unit)]
            with unit.summon_full_params(unit, recurse=False, writeback=write), raise_on_all_ranks():
                results.append(act(own_weights(modules)))
        return results

    def _model_state(self) -> State:
        """``state_dict`` would gather."""
        return dict(self.model.named_parameters()) | dict(self.model.named_buffers())

    def _load_model(self, state: State) -> None:
        _copy(state, self._model_state())


class _DeepSpeedState(TrainingState):
    is_flat = True

    @property
    def _zero(self) -> Any:
        return zero_optimizer(self.optimizers[0]) if len(self.optimizers) == 1 else None

    @property
    def _partitions_weights(self) -> bool:
        return type(self._zero).__name__.endswith("Stage3")

    def unsupported_reason(self) -> str | None:
        if self._zero is None:
            return "the monitor was not given the DeepSpeed engine's optimizer, engine.optimizer"
        if not type(self._zero).__name__.startswith("DeepSpeedZeroOptimizer"):
            return f"DeepSpeed's {type(self._zero).__name__} is not supported; its ZeRO stages are"
        return "DeepSpeed keeps the state on NVMe" if getattr(self._zero, "swap_optimizer", False) else None

    def for_weights(self, act: Callable[[Weights], Result], *, write: bool) -> list[Result]:
        gathered, results, seen = sys.modules["deepspeed"].zero.GatheredParameters, [], set[int]()
        for number, module in enumerate(self.model.modules()):
            if own := [p for p in module.parameters(recurse=False) if p.requires_grad and id(p) not in seen]:
                seen.update(map(id, own))
                with raise_on_all_ranks():
                    gathering = gathered(own, 0 if write else None, enabled=self._partitions_weights)
                with gathering, raise_on_all_ranks():
                    found = own_weights([(number, module)]).items()
                    results.append(act({key: one for key, one in found if any(one[0] is p for p in own)}))
        if write:
            self._zero.refresh_fp32_params()
        return results

    def _own_state(self) -> State:
        """It has this rank's master weights, from which the model's own follow."""
        return {"zero": self._zero.state_dict(), "buffers": dict(self.model.named_buffers())}

    def _load_own(self, state: State) -> None:
        base, ranks = innermost(self._zero), dist.get_world_size(self._zero.dp_process_group)
        rates = [group["lr"] for group in base.param_groups]
        _copy(state["buffers"], dict(self.model.named_buffers()))
        if self._partitions_weights:
            self._zero.checkpoint_event_prologue()
        self._zero.load_state_dict([state["zero"]] * ranks, load_from_fp32_weights=True)
        for group, lr in zip(base.param_groups, rates, strict=True):
            group["lr"] = lr

    def _share_loaded(self) -> None:
        if self._partitions_weights:
            self._zero.checkpoint_event_epilogue()
        else:
            self._zero.update_lp_params()


def _is_unit(module: nn.Module) -> bool:
    return hasattr(type(module), "summon_full_params")


def _below(module: nn.Module) -> Iterator[nn.Module]:
    """The modules inside it, down to the next units."""
    for child in module.children():
        if not _is_unit(child):
            yield child
            yield from _below(child)


@torch.no_grad()
def _copy(saved: Mapping[str, Tensor], live: Mapping[str, Tensor]) -> None:
    if {name: x.shape for name, x in saved.items()} != {name: x.shape for name, x in live.items()}:
        raise ValueError("the model's parameters or buffers have changed")
    for name, tensor in live.items():
        tensor.copy_(saved[name])
