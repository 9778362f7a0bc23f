"""Which modules can lend their name to an attention layer, and what they are called."""

import re

import torch
from torch import nn

from .._torch import WRAPPER_NAMES, is_compile_wrapper
from ..patterns import Patterns, select
from .listeners import Frame

HAND_OVER = "call stabilizer.observe_attention(q, k) beside the kernel"


def module_names(model: nn.Module, include: Patterns = None, exclude: Patterns = None) -> dict[int, str]:
    """The chosen modules' names by id, as they are without compile, FSDP and checkpoint wrappers."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"Expected a torch.nn.Module, got {type(model).__name__}. Pass the model itself.")
    names = {
        id(module): ".".join(part for part in name.split(".") if part not in WRAPPER_NAMES)
        for name, module in model.named_modules()
    }
    chosen = set(select(names.values(), include, exclude))
    return {key: name for key, name in names.items() if name in chosen}


def holders(model: nn.Module) -> frozenset[int]:
    """The ids of the modules that can hold attention."""
    # PyTorch's own leaves hold no attention, and an nn.Softmax should not lend its name to the layer.
    # torch.compile's wrapper only repeats the module inside it.
    return frozenset(
        id(module)
        for module in model.modules()
        if (module is model or module._modules or not type(module).__module__.startswith("torch.nn."))
        and not is_compile_wrapper(module)
    )


def looks_like_attention(frame: Frame) -> bool:
    if isinstance(frame.module, torch.jit.ScriptModule):
        return bool(
            re.search("aten::(scaled_dot_product_attention|softmax)", str(frame.module.inlined_graph))
        )
    return frame.named_attention


def unseen(module: nn.Module) -> str:
    if isinstance(module, torch.jit.ScriptModule):
        return "TorchScript hides its operations. Pass the model from before scripting"
    return f"no softmax attention was seen in this {type(module).__name__}. For a custom kernel, {HAND_OVER}"
