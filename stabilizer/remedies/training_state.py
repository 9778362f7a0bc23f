"""A run as the remedies see it: its state, how to put that back whole or not at all, and its weights.

`TrainingState` serves one device, DDP and DTensors. flat_state.py has the stacks that flatten their weights.
"""

import copy
import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Protocol, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .._torch import tree_map
from ..distributed import (
    all_reduce_max,
    is_sharded,
    raise_on_all_ranks,
    reshard,
    with_dtensors,
    with_local_shards,
)
from ..optimizers import held_ids, hides_master_weights, innermost, unwrapped
from ..reparam import GROUP_KEY, group_states
from .host_memory import to_host
from .optimizer_state import hidden_state, load_optimizer, standard_layer
from .weight_bounds import Weights, trained_weights

State = dict[str, Any]
Result = TypeVar("Result")


class Stateful(Protocol):
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: dict[str, Any], /) -> object: ...


@dataclass(frozen=True)
class TrainingState:
    """Everything that going back in time has to restore."""

    model: nn.Module
    optimizers: Sequence[Optimizer]
    others: Mapping[str, Stateful]  # by their stored names: "detector", and "precision" for the loss scale
    split: bool = False  # the user says that other ranks hold other layers or heads
    is_flat: ClassVar[bool] = False

    @cached_property
    def is_split(self) -> bool:
        """Whether this rank knows nothing of some weights, as in a pipeline. Every rank must ask at first."""
        digest = zlib.crc32(repr([name for name, _ in self.model.named_parameters()]).encode())
        most, least = all_reduce_max([digest, -digest])
        return self.split or most != -least

    @property
    def is_sharded(self) -> bool:
        return self.is_flat or is_sharded(self.model)

    @property
    def scaler(self) -> Stateful | None:
        """What holds the fp16 loss scale, if the run has one."""
        return self.others.get("precision")

    def unsupported_reason(self) -> str | None:
        """Return what keeps its state out of reach, if anything does."""
        for optimizer in (inner for outer in self.optimizers for inner in unwrapped(outer)):
            if hasattr(optimizer, "consolidate_state_dict"):
                return f"{type(optimizer).__name__} hides its state"
            if hides_master_weights(optimizer):
                return f"{type(optimizer).__name__} keeps master weights outside its state"
        for optimizer in self.optimizers if not self.is_flat else ():
            if standard_layer(optimizer) is None:
                return f"{type(optimizer).__name__} has a state_dict of its own kind"
        return None

    @property
    def trains_copies(self) -> bool:
        """Whether the optimizers hold none of the model's weights, but master copies of them."""
        own = {id(weight) for weight in self.model.parameters() if weight.requires_grad}
        held = held_ids(self.optimizers)
        return not self.is_flat and bool(own) and own.isdisjoint(held)

    def weights(self) -> Weights:
        """Return the weights that the optimizers train."""
        reshard(self.model)
        return trained_weights(self.model, list(map(innermost, self.optimizers)))

    def for_weights(self, act: Callable[[Weights], Result], *, write: bool) -> list[Result]:
        """Call ``act`` on all trained weights, in as many parts as it takes, and return each result.

        It may need the other ranks, so call it inside `raise_on_all_ranks`.
        """
        return [act(self.weights())]

    def state(self) -> State:
        """Return all of it. The tensors are the run's own, and no copies."""
        return self._own_state() | {"others": {name: one.state_dict() for name, one in self.others.items()}}

    def restore(self, state: State) -> None:
        """Load ``state`` on every rank, or raise on every rank with nothing changed.

        It is first loaded with the run's own tensors in the place of its own, which tests that it fits and
        changes no weight. Then its values are copied into those. So no second state has to be held anywhere.
        """
        copies: list[tuple[Tensor, Tensor]] = []
        with raise_on_all_ranks():
            own = with_local_shards(self.state())
            state = _on_own_tensors(with_local_shards(state), own, copies)
            untouched = {id(tensor) for tensor, _ in copies}
            present = tree_map(lambda x: x if id(x) in untouched else to_host(x), own)
        try:
            with raise_on_all_ranks():
                self._load(state)
        except Exception:
            # Loading goes in a fixed order, so if it fails at the same place again, all before it is undone.
            with suppress(Exception):
                self._load(present)
            raise
        else:
            with raise_on_all_ranks(), torch.no_grad():
                for tensor, values in copies:
                    tensor.copy_(values)
                self._load(state)  # again, since a `state_dict` may hand out copies
        finally:
            self._share_loaded()
        for optimizer in self.optimizers:
            optimizer.zero_grad()

    def _load(self, state: State) -> None:
        self._load_own(with_dtensors(state))
        for name, other in self.others.items():
            if saved := state["others"].get(name):
                other.load_state_dict(saved)

    def _own_state(self) -> State:
        """Return the model's and the optimizers' state, without the learning rate and other settings."""
        reshard(self.model)
        moments = [standard_layer(optimizer).state_dict()["state"] for optimizer in self.optimizers]
        in_model = set(map(id, self.model.parameters()))
        return {
            "model": self._model_state(),
            "optimizers": moments,
            "hidden": [hidden_state(*pair, in_model) for pair in zip(self.optimizers, moments, strict=True)],
            GROUP_KEY: list(map(group_states, self.optimizers)),
        }

    def _load_own(self, state: State) -> None:
        self._load_model(state["model"])
        for i, (optimizer, moments) in enumerate(zip(self.optimizers, state["optimizers"], strict=True)):
            loaded = standard_layer(optimizer).state_dict() | {"state": moments}
            reparam = state[GROUP_KEY][i] if GROUP_KEY in state else []  # format 1 had none
            for group, batches in zip(loaded["param_groups"], reparam, strict=False):
                group.update({GROUP_KEY: batches} if batches else {})
            load_optimizer(optimizer, loaded, state["hidden"][i] if "hidden" in state else None)

    def _model_state(self) -> State:
        return self.model.state_dict()

    def _load_model(self, state: State) -> None:
        self.model.load_state_dict(state)

    def _share_loaded(self) -> None:
        """Do whatever part of loading needs the other ranks."""


def _on_own_tensors(saved: Any, own: Any, copies: list[tuple[Tensor, Tensor]]) -> Any:
    """Return a copy of ``saved`` that has the tensors of ``own`` wherever those are alike.

    Each of these is added to ``copies``, with the tensor that it stands in for.
    """
    if isinstance(saved, Tensor):
        is_plain = type(own) in (Tensor, nn.Parameter) and own.layout == saved.layout == torch.strided
        if is_plain and (own.shape, own.dtype) == (saved.shape, saved.dtype) and _is_writable(own):
            copies.append((own, saved))
            return own
        return saved.clone()
    if isinstance(saved, dict):
        found, known = copy.copy(saved), own if isinstance(own, dict) else {}
        found.update({key: _on_own_tensors(value, known.get(key), copies) for key, value in saved.items()})
        return found
    if type(saved) in (list, tuple) and type(own) is type(saved) and len(own) == len(saved):
        return type(saved)(_on_own_tensors(*pair, copies) for pair in zip(saved, own, strict=True))
    return tree_map(lambda x: x.clone() if isinstance(x, Tensor) else copy.deepcopy(x), saved)


def _is_writable(tensor: Tensor) -> bool:
    is_expanded = any(
        size > 1 and not stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return not (is_expanded or tensor.is_meta or tensor.is_inference())
