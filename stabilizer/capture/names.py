"""Which modules can lend their name to an attention layer, and what they are called."""

import re

import torch
from torch import nn

from .._torch import is_compile_wrapper
from .listeners import Frame

HAND_OVER = "call stabilizer.observe_attention(q, k) beside the kernel"


def attention_holders(model: nn.Module) -> frozenset[int]:
    """Return the ids of the modules that can hold attention."""
    # PyTorch's own leaves hold no attention, and an nn.Softmax should not lend its name to the layer.
    # torch.compile's wrapper only repeats the module inside it.
    return frozenset(
        id(module)
        for module in model.modules()
        if (module is model or module._modules or not type(module).__module__.startswith("torch.nn."))
        and not is_compile_wrapper(module)
    )


def looks_like_attention(frame: Frame) -> bool:
    """Return whether the module should have attended, by its class's name or its TorchScript graph."""
    if isinstance(frame.module, torch.jit.ScriptModule):
        return bool(
            re.search("aten::(scaled_dot_product_attention|softmax)", str(frame.module.inlined_graph))
        )
    return frame.has_attention_class_name


def unseen_reason(module: nn.Module) -> str:
    """Say why no attention was found in a module that looks as if it had some."""
    if isinstance(module, torch.jit.ScriptModule):
        return "TorchScript hides its operations. Pass the model from before scripting"
    return (
        f"no softmax attention was recognised in this {type(module).__name__}. It skipped its attention, or "
        "has another kind (linear, deformable, in sliding chunks), or runs a custom kernel. For a kernel, "
        f"{HAND_OVER}"
    )
