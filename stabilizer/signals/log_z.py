"""The mean log-sum-exp of the model's output logits, which drifts before those logits diverge."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..distributed import is_dtensor
from ..module_names import all_names
from ..records import WHOLE_MODEL
from .signal import Key, Signal

_HEAD = re.compile(
    r"\w*head|classifier|score|output(_layer|_proj(ection)?)?|embed_out|unembed\w*|(to_)?logits"
)
_MAX_LOGITS = 2**21  # that are read from one batch: with 50,000 classes, those of 41 tokens


class OutputLogZ(Signal):
    """Reads the output layer, and then each module around it, which may have capped or scaled its logits."""

    names = ("output_log_z",)
    _modules: tuple[nn.Module, ...] = ()
    _latest: Tensor | None = None  # [sum, count] of the batch that is running
    _total: Tensor | None = None

    def before_step(self) -> None:
        self._modules, self._latest, self._total = (), None, None
        self._head = head = _output_layer(self.model)
        if head is not None:
            name = next(name for name, module in self.model.named_modules() if module is head)
            parts = name.split(".")
            self._modules = tuple(
                self.model.get_submodule(".".join(parts[:i])) for i in range(len(parts) + 1)
            )
        elif not self.placement.is_split:  # The model may lie inside a few wrappers, and return `.logits`.
            self._modules = tuple(
                module for name, module in self.model.named_modules() if name.count(".") < 2
            )

    def modules(self) -> Iterable[nn.Module]:
        return self._modules

    @contextmanager
    def watch(self) -> Iterator[None]:
        yield
        self._keep_latest()

    def after_forward(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any
    ) -> None:
        if module is self._head:
            self._keep_latest()
        # A bare tensor from around the layer may hold probabilities, whose sum says nothing.
        logits = output if module is self._head else getattr(output, "logits", None)
        if not isinstance(logits, Tensor) or is_dtensor(logits) or logits.is_nested or not logits.numel():
            return
        classes = logits.shape[-1] if logits.ndim > 1 and logits.is_floating_point() else 0
        # With fewer than the layer has, other ranks hold the rest.
        if classes > 1 and (self._head is None or classes == self._head.out_features):
            rows = logits.reshape(-1, logits.shape[-1])
            step = math.ceil(rows.numel() / _MAX_LOGITS)
            while math.gcd(step, len(rows)) > 1:  # or it would keep to a few positions
                step += 1
            log_z = rows[::step].float().logsumexp(1)
            self._latest = torch.stack([log_z.sum(), torch.full_like(log_z[0], len(log_z))])

    def sums(self) -> Mapping[Key, Tensor]:
        total, self._total = self._total, None
        return {} if total is None else {(): total}

    def values(self, sums: Mapping[Key, list[float]]) -> dict[str, dict[str, float]]:
        return {"output_log_z": {WHOLE_MODEL: sums[()][0] / sums[()][1]}} if sums else {}

    def _keep_latest(self) -> None:
        if self._latest is not None:
            self._total = self._latest if self._total is None else self._total + self._latest
        self._latest = None


def _output_layer(model: nn.Module) -> nn.Linear | None:
    """Return the linear layer outside the blocks that is named as a head, or has a class for each token."""
    names = all_names(model)[0]
    tokens = {layer.num_embeddings for layer in model.modules() if isinstance(layer, nn.Embedding)}
    outside = [
        layer
        for layer in model.modules()
        if isinstance(layer, nn.Linear)
        and layer.out_features > 1
        and not re.search(r"(^|\.)\d+\.", names[id(layer)])
    ]
    named = [layer for layer in outside if _HEAD.fullmatch(names[id(layer)].rpartition(".")[2])]
    by_token = [layer for layer in named or outside if layer.out_features == max(tokens, default=0)]
    return next(reversed(by_token or named), None)
