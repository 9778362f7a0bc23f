"""Which weights have their steps bounded, which follow those, and whether the run is a fine-tune.

The bounded ones are the matrices inside the model's blocks. Embeddings and output layers are not: in a
healthy run with a large vocabulary, their steps have many times the spectral norm of any other's.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor, nn

from ..distributed import all_reduce_max, reshard
from ..module_names import all_names
from ..reparam import sign_of_training

# The start of `layers.3.mlp.weight` or `layers.3.w`. In `3.weight` the number is only a layer's.
_BLOCK = re.compile(r"(.*?\.)??\d+\.(?!(weight|bias)\w*$)")
_EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)
_CONVOLUTIONS = tuple(getattr(nn, f"Conv{kind}{axes}d") for kind in ("", "Transpose") for axes in (1, 2, 3))
_MIN_VOCABULARY = 8192  # A shorter table may be as long as a hidden layer is wide, by chance.


class MatrixInfo(NamedTuple):
    name: str
    shape: tuple[int, ...]  # [rows, columns], or [experts, rows, columns]


class BoundedMatrices:
    """Finds the matrices whose steps are bounded. Every rank must create it, as the stages of a pipeline
    have to agree on what is an output layer.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        reshard(model)
        tables = [len(layer.weight) for layer in model.modules() if isinstance(layer, _EMBEDDINGS)]
        in_blocks = any(_BLOCK.match(info.name) for _, info in self._matrices())
        classes = [len(weight) for _, weight in self._linear_weights_outside_blocks()]
        found = all_reduce_max([max(tables, default=0), max(classes, default=0), in_blocks])
        self._vocabulary, most_classes, self._has_blocks = found
        self.predicts_tokens = 0 < self._vocabulary == most_classes

    def by_id(self) -> dict[int, MatrixInfo]:
        """Return them by the weight's id, as the model is now."""
        reshard(self._model)
        return {id(weight): info for weight, info in self._matrices() if self._is_bounded(info)}

    def output_layer(self) -> dict[int, MatrixInfo]:
        """Return, in the same form, a language model's output layer if it trains. It may be tied."""
        bounded = self.by_id()
        for name, weight in self._linear_weights_outside_blocks():
            if weight.requires_grad and len(weight) == self._vocabulary and id(weight) not in bounded:
                return {id(weight): MatrixInfo(name, tuple(weight.shape))}
        return {}

    def _linear_weights_outside_blocks(self) -> Iterator[tuple[str, Tensor]]:
        """Yield them with their names, the last first."""
        names = all_names(self._model)[0]
        for layer in reversed([one for one in self._model.modules() if isinstance(one, nn.Linear)]):
            for own_name, weight in layer.named_parameters(recurse=False):
                name = f"{names[id(layer)]}.{own_name}"
                if not nn.parameter.is_lazy(weight) and weight.ndim == 2 and not _BLOCK.match(name):
                    yield name, weight

    def _is_bounded(self, matrix: MatrixInfo) -> bool:
        is_vocabulary_sized = max(matrix.shape) == self._vocabulary >= _MIN_VOCABULARY
        if _BLOCK.match(matrix.name):  # where an MLP may be as wide, and a head predicts a later token
            return not (is_vocabulary_sized and "head" in matrix.name)
        return not self._has_blocks and not is_vocabulary_sized

    def _matrices(self) -> Iterator[tuple[Tensor, MatrixInfo]]:
        """Yield the trainable matrices that are not embeddings, or tied to one."""
        names, layers = all_names(self._model)[0], list(self._model.modules())
        tables = {id(layer.weight) for layer in layers if isinstance(layer, _EMBEDDINGS)}
        for layer in layers:
            for name, weight in layer.named_parameters(recurse=False):
                if nn.parameter.is_lazy(weight) or id(weight) in tables or not weight.requires_grad:
                    continue
                if weight.ndim == 3 and not isinstance(layer, _CONVOLUTIONS):
                    shape = tuple(weight.shape)
                else:
                    shape = (*weight.shape[:1], weight.shape[1:].numel())
                if weight.numel() and weight.ndim > 1 and min(shape[-2:]) > 1 and weight.is_floating_point():
                    yield weight, MatrixInfo(f"{names[id(layer)]}.{name}", shape)


def is_pretrained(model: nn.Module) -> bool:
    """Return whether the parts of the model that train show signs of earlier training.

    A part is a numbered block, or else a layer. So adapters count with the blocks that they sit in, and a new
    model does not count with a frozen encoder or teacher. Every rank must ask, and it waits for the device.
    """
    reshard(model)
    trained = [name for name, weight in model.named_parameters() if weight.requires_grad]
    blocks = dict.fromkeys(found[0][:-1] for found in map(_BLOCK.match, trained) if found)
    owners = dict.fromkeys(name.rpartition(".")[0] for name in trained if not _BLOCK.match(name))
    layers = (owner for owner in map(model.get_submodule, owners) if not list(owner.children()))
    parts = nn.ModuleList([*map(model.get_submodule, blocks), *layers])
    return bool(all_reduce_max([sign_of_training(parts, [], doubt_counts=False) is not None])[0])
