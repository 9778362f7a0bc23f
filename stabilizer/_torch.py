"""Every private torch name that the library uses, and every look at the stack or the heap.

torch may change any of these in any release, often without an error: a renamed attribute just reads as
absent. So they are all here, each with a test in tests/test_torch.py that fails when its behaviour changes.
This file imports nothing from the library, and Dynamo only when it is needed, since that takes a second.
"""

import gc
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from types import FrameType
from typing import Any, TypeVar

import torch
import torch.utils.checkpoint
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.nn.modules import module as nn_module
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map as tree_map
from torch.utils._pytree import tree_map_only as tree_map_only

T = TypeVar("T")

# Tensors and modes

function_modes = torch.overrides._get_current_function_mode_stack  # the innermost last
without_dispatch_modes = _disable_current_modes
without_subclass_overrides = torch._C.DisableTorchFunctionSubclass


def has_dispatch_modes() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0


def in_func_transform() -> bool:
    return torch._C._are_functorch_transforms_active()


def is_func_transformed(tensor: Tensor) -> bool:
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def version(tensor: Tensor) -> int | None:
    """A count of in-place changes. It misses those through ``.data``, and inference tensors have none."""
    return None if tensor.is_inference() else tensor._version


# Modules

# The attributes under which torch.compile, FSDP1 and checkpoint_wrapper hold the module that they wrap.
WRAPPER_NAMES = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")


def is_managed_by_fsdp(layer: nn.Module) -> bool:
    """Both FSDP1 and FSDP2 put this mark on every module they shard."""
    return getattr(layer, "_is_fsdp_managed_module", False)


def has_packed_projection(layer: nn.MultiheadAttention) -> bool:
    """Whether its forward reads ``in_proj_weight``, and not a weight each for q, k and v."""
    return layer._qkv_same_embed_dim


def copy_format_versions(source: Mapping[Any, Any], target: Mapping[Any, Any]) -> None:
    """A state dict carries its layers' format versions beside its items."""
    if hasattr(source, "_metadata"):
        vars(target)["_metadata"] = source._metadata


@contextmanager
def global_forward_hook(hook: Callable[..., Any]) -> Iterator[None]:
    """Run ``hook`` after every module call, with its kwargs, and also when the call raises."""
    with nn_module.register_module_forward_hook(hook, with_kwargs=True, always_call=True) as handle:
        try:
            yield
        finally:
            nn_module._global_forward_hooks_with_kwargs.pop(handle.id, None)  # remove() forgets it


# Compilation


def is_compile_wrapper(module: nn.Module) -> bool:
    return "_orig_mod" in module._modules


def is_compiled(module: nn.Module) -> bool:
    """By ``torch.compile(module)`` or ``module.compile()``."""
    return is_compile_wrapper(module) or vars(module).get("_compiled_call_impl") is not None


@dataclass
class _Diversion:
    module: nn.Module
    handle: Callable[..., Any]
    before: Callable[..., Any] | None
    blocks: int = 0

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        uncompiled = self.module._call_impl
        return self.handle(self.module, self.before or uncompiled, uncompiled, *args, **kwargs)


@contextmanager
def divert_calls(module: nn.Module, handle: Callable[..., Any]) -> Iterator[None]:
    """Send calls to ``handle(module, usual, uncompiled, *args, **kwargs)``, which is given both ways on.

    Blocks that overlap share the first one's ``handle``, and may end in any order.
    """
    state = vars(module)  # torch.compile's wrapper would pass an assignment on to the module inside it
    diversion = state.get("_compiled_call_impl")
    if not isinstance(diversion, _Diversion):
        diversion = state["_compiled_call_impl"] = _Diversion(module, handle, diversion)
    diversion.blocks += 1
    try:
        yield
    finally:
        diversion.blocks -= 1
        if not diversion.blocks:
            del state["_compiled_call_impl"]
            if diversion.before is not None:
                state["_compiled_call_impl"] = diversion.before


def inside_compiled_function() -> bool:
    """Whether a caller is a function given to ``torch.compile``, even if compilation is turned off."""
    codes = (frame.f_code for frame in _stack())
    return any(code.co_name == "compile_wrapper" and "_dynamo" in code.co_filename for code in codes)


# Flex attention


@contextmanager
def divert_flex_operator(handle: Callable[..., Any]) -> Iterator[None]:
    """Have ``flex_attention`` call ``handle`` in the place of its higher-order operator."""
    module: Any = import_module("torch.nn.attention.flex_attention")
    operator, module.flex_attention_hop = module.flex_attention_hop, handle
    try:
        yield
    finally:
        module.flex_attention_hop = operator


def flex_operator(*args: Any) -> Any:
    return torch.ops.higher_order.flex_attention(*args)


def indexing_under_vmap() -> AbstractContextManager[Any]:
    """Lets a ``score_mod`` index its own tensors with vmapped scalars, as flex does."""
    from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex

    return TransformGetItemToIndex()


# Autograd and activation checkpointing


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def running_backward_node() -> Any:
    return torch._C._current_autograd_node()


def running_functions(module: nn.Module) -> tuple[list[Any], bool]:
    """The nodes of the autograd Functions now in their forward, which is how reentrant checkpointing works
    in any library, and whether a checkpoint of either kind began inside the running call of ``module``."""
    nodes, inside_module, module_reached = [], False, False
    for frame in _stack():
        code, began = frame.f_code, False
        if code.co_name == "_call_impl" and not module_reached:
            module_reached = _first_argument(frame) is module
        elif code.co_name == "forward" and code.co_varnames[:1] != ("self",):
            began = isinstance(context := _first_argument(frame), BackwardCFunction)
            nodes += [context] if began else []
        else:
            began = frame.f_globals is vars(torch.utils.checkpoint)
        inside_module |= began and not module_reached
    return nodes, inside_module


def running_checkpoints() -> list[Any]:
    """The records of the non-reentrant checkpoints now in their forward, held by their saved-tensor hooks."""
    autograd: Any = torch._C._autograd
    stack = []
    while (hooks := autograd._top_saved_tensors_default_hooks(True)) is not None:  # only the top is visible
        stack.append(hooks)
        autograd._pop_saved_tensors_default_hooks()
    for hooks in reversed(stack):
        autograd._push_saved_tensors_default_hooks(*hooks)
    ours = [pack for pack, _ in stack if getattr(pack, "__module__", "") == "torch.utils.checkpoint"]
    held = [cell.cell_contents for pack in ours for cell in pack.__closure__ or ()]
    return [value for value in held if isinstance(value, torch.utils.checkpoint._CheckpointFrame)]


def divert_recomputation(checkpoint: Any, handle: Callable[..., Any]) -> None:
    """Have one of ``running_checkpoints`` recompute through ``handle(recompute, *args)``."""
    checkpoint.recompute_fn = partial(handle, checkpoint.recompute_fn)


# The stack and the heap


def called_by_torch_forward(depth: int) -> bool:
    """Whether the function ``depth`` calls above the one that asks is the forward of a torch.nn layer."""
    frame = sys._getframe(depth + 1)
    return frame.f_code.co_name == "forward" and frame.f_globals.get("__package__") == "torch.nn.modules"


def locals_of_caller(name: str) -> Mapping[str, Any] | None:
    """The variables of the innermost running function of this name, if there is one."""
    return next((frame.f_locals for frame in _stack() if frame.f_code.co_name == name), None)


def live_instances(cls: type[T]) -> list[T]:
    """It looks at every object in the process, and by type, since a proxy's ``__class__`` may run code."""
    return [found for found in gc.get_objects() if issubclass(type(found), cls)]


def _stack() -> Iterator[FrameType]:
    """The callers of the function that iterates. Holding its own frame would make a reference cycle."""
    frame = sys._getframe(1).f_back
    while frame is not None:
        yield frame
        frame = frame.f_back


def _first_argument(frame: FrameType) -> Any:
    return frame.f_locals.get(frame.f_code.co_varnames[0]) if frame.f_code.co_argcount else None


# Operators


def operator_schema(func: Any) -> torch.FunctionSchema | None:
    """The schema of a ``torch.ops`` overload, or of a packet's default one. None for any other function."""
    if isinstance(func, torch._ops.OpOverloadPacket):
        func = getattr(func, "default", None)
    return func._schema if isinstance(func, torch._ops.OpOverload) else None
