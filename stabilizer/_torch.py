"""Every private torch name that the library uses, and every look at the stack or the heap.

torch may change any of these in any release, often without an error: a renamed attribute just reads as
absent. So they are all here, each with a test in tests/test_torch.py that fails when its behaviour changes.
This file imports nothing from the library, and Dynamo only when it is needed, since that takes a second.
"""

import gc
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from types import CodeType, FrameType
from typing import Any, TypeVar

import torch
import torch.utils.checkpoint
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.nn.modules import module as nn_module
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map as tree_map
from torch.utils._pytree import tree_map_only as tree_map_only
from torch.utils.hooks import RemovableHandle

T = TypeVar("T")
_TORCH = torch.__file__.removesuffix("__init__.py")
_HOOKED_STEP = "Optimizer.profile_hook_step.<locals>.wrapper"
_INNERMOST_HOOKS = "stabilizer_innermost_hooks"

# Tensors and modes

# Each takes two lists of tensors, and on a GPU needs one launch for all of them.
foreach_add_, foreach_sub_, foreach_copy_ = torch._foreach_add_, torch._foreach_sub_, torch._foreach_copy_
foreach_norm = torch._foreach_norm
sparse_indices = Tensor._indices  # `indices` needs a coalesced tensor, and coalescing waits for the device
function_modes = torch.overrides._get_current_function_mode_stack  # the innermost last
without_dispatch_modes = _disable_current_modes
without_subclass_overrides = torch._C.DisableTorchFunctionSubclass


def has_dispatch_modes() -> bool:
    """Return whether any dispatch mode is active."""
    return torch._C._len_torch_dispatch_stack() > 0


def in_func_transform() -> bool:
    """Return whether a ``torch.func`` transform, such as vmap or grad, is running."""
    return torch._C._are_functorch_transforms_active()


def is_func_transformed(tensor: Tensor) -> bool:
    """Return whether a ``torch.func`` transform has wrapped this tensor."""
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def version(tensor: Tensor) -> int | None:
    """Return how often a tensor was changed in place, or None for an inference tensor.

    The count misses changes through ``.data``.
    """
    return None if tensor.is_inference() else tensor._version


@contextmanager
def full_precision_matmul(device: torch.device) -> Iterator[None]:
    """Suspend TF32 and bf16 in the device's fp32 matrix products, and leave every setting as it was."""
    read, write = torch._C._get_fp32_precision_getter, torch._C._set_fp32_precision_setter
    backend = "cuda" if device.type == "cuda" else "mkldnn"
    if read(backend, "matmul") in ("none", "ieee"):
        yield
        return
    # A setting of "none" reads as the one above it, so its own value shows only while those are "none" too.
    own = {}
    for level in (("generic", "all"), (backend, "all"), (backend, "matmul")):
        own[level] = read(*level)
        write(*level, "none")
    for level, value in own.items():
        write(*level, value)
    write(backend, "matmul", "ieee")
    try:
        yield
    finally:
        write(backend, "matmul", own[backend, "matmul"])


# Modules

# The attributes under which torch.compile, FSDP1 and checkpoint_wrapper hold the module that they wrap.
WRAPPER_NAMES = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")


def is_managed_by_fsdp(layer: nn.Module) -> bool:
    """Return whether FSDP1 or FSDP2 shards this module. Both mark every module that they shard."""
    return getattr(layer, "_is_fsdp_managed_module", False)


def is_managed_by_fsdp1(layer: nn.Module) -> bool:
    """Return whether this module holds one of FSDP1's flat parameters, or views of one."""
    return any(getattr(weight, "_fsdp_flattened", False) for weight in layer.parameters(recurse=False))


def replica_key(module: nn.Module) -> int:
    """Return a number that a module shares with the replicas that ``nn.DataParallel`` makes of it."""
    return id(module._forward_hooks)


def is_replica(module: nn.Module) -> bool:
    """Return whether ``nn.DataParallel`` made this module as a copy of another."""
    return vars(module).get("_is_replica", False)


def has_packed_projection(layer: nn.MultiheadAttention) -> bool:
    """Return whether the layer's forward reads ``in_proj_weight``, and not a weight each for q, k and v."""
    return layer._qkv_same_embed_dim


def copy_format_versions(source: Mapping[Any, Any], target: Mapping[Any, Any]) -> None:
    """Give one state dict the layers' format versions that another carries beside its items."""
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


def forward_hooks(module: nn.Module | None) -> list[tuple[dict[int, Any], int, int]]:
    """Return a module's forward hooks and pre-hooks, or with None the global ones.

    Each is given as its table, its key there, and how many arguments it takes after the module.
    """
    if module is None:
        before, after = nn_module._global_forward_pre_hooks, nn_module._global_forward_hooks
        with_kwargs = {*nn_module._global_forward_hooks_with_kwargs}
    else:
        before, after = module._forward_pre_hooks, module._forward_hooks
        with_kwargs = {*module._forward_pre_hooks_with_kwargs, *module._forward_hooks_with_kwargs}
    return [(table, key, n + (key in with_kwargs)) for table, n in ((before, 1), (after, 2)) for key in table]


def registered(module: nn.Module) -> list[dict[str, Any]]:
    """Return a module's tables of parameters, buffers and children, whose entries ``vars`` does not list."""
    return [module._parameters, module._buffers, module._modules]


def backward_hook_tables(module: nn.Module | None) -> list[dict[int, Any]]:
    """Return the tables of a module's backward hooks and pre-hooks, or with None the global ones."""
    if module is None:
        return [nn_module._global_backward_pre_hooks, nn_module._global_backward_hooks]
    return [module._backward_pre_hooks, module._backward_hooks]


@contextmanager
def before_module_calls(prepare: Callable[[nn.Module], None]) -> Iterator[None]:
    """Run ``prepare`` before every module call, and unlike a global hook, before that reads its hooks."""
    call = nn.Module.__call__

    def prepared(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        prepare(module)
        return call(module, *args, **kwargs)

    nn.Module.__call__ = prepared  # type: ignore[method-assign]
    try:
        yield
    finally:
        nn.Module.__call__ = call  # type: ignore[method-assign]


# Optimizers


def move_step_hooks_inward(
    optimizer: torch.optim.Optimizer, pre: RemovableHandle, post: RemovableHandle
) -> None:
    """Make ``pre`` the last hook before a step, and ``post`` the first after it, but for the innermost."""
    before: Any = optimizer._optimizer_step_pre_hooks
    after: Any = optimizer._optimizer_step_post_hooks
    for pre_id, post_id in ((pre.id, post.id), vars(optimizer).get(_INNERMOST_HOOKS, (None, None))):
        if pre_id in before:
            before.move_to_end(pre_id)
            after.move_to_end(post_id, last=False)


def keep_step_hooks_innermost(
    optimizer: torch.optim.Optimizer, pre: RemovableHandle, post: RemovableHandle
) -> None:
    """Move these hooks inward, and keep them inside any others that are moved inward later."""
    vars(optimizer)[_INNERMOST_HOOKS] = pre.id, post.id
    move_step_hooks_inward(optimizer, pre, post)


def move_step_hook_outward(optimizer: torch.optim.Optimizer, pre: RemovableHandle) -> None:
    """Make ``pre`` the first hook before a step."""
    before: Any = optimizer._optimizer_step_pre_hooks
    before.move_to_end(pre.id, last=False)


def skips_on_device(optimizer: torch.optim.Optimizer) -> bool:
    """Return whether it is a fused optimizer of torch, whose step does nothing if its ``found_inf`` is 1."""
    is_fused = all(group.get("fused") for group in optimizer.param_groups)
    return is_fused and getattr(optimizer, "_step_supports_amp_scaling", False)


def loss_scale(scaler: Any) -> Tensor | None:
    """Return a ``GradScaler``'s own tensor, without a wait. It is None until a loss has been scaled."""
    scale: Tensor | None = getattr(scaler, "_scale", None)
    return scale


def scalar_factor(product: Tensor) -> Tensor | None:
    """Return the float32 tensor by which a loss was last multiplied. Ask before its backward pass."""
    node: Any = product.grad_fn
    while node is not None and node.name() in ("MulBackward0", "DivBackward0"):
        # Under checkpointing, to read a saved tensor would recompute it.
        if node.next_functions[1][0] is not None or node._raw_saved_other.unpack_hook is not None:
            return None
        factor = node._saved_other
        if isinstance(factor, Tensor) and factor.numel() == 1 and factor.dtype == torch.float32:
            return factor
        node = node.next_functions[0][0]
    return None


def is_nested_step(optimizer: torch.optim.Optimizer) -> bool:
    """Return whether a subclass's ``step`` has called its parent's, which runs the hooks a second time."""
    frames = (frame for frame in _stack() if frame.f_code.co_qualname == _HOOKED_STEP)
    return sum(frame.f_locals.get("self") is optimizer for frame in frames) > 1


def is_priming_optimizer() -> bool:
    """Return whether torch.distributed.checkpoint is taking a mock step, to set up optimizer state."""
    return locals_of_caller("_init_optim_state") is not None


# Parallelism


def in_context_parallel() -> bool:
    """Return whether ``scaled_dot_product_attention`` now works on one rank's part of each sequence."""
    tensor: Any = sys.modules.get("torch.distributed.tensor")
    handlers = tensor.DTensor._op_dispatcher._custom_op_handlers if tensor else ()
    return getattr(torch.ops.aten, SDPA_FLASH).default in handlers


def in_pipeline_rehearsal() -> bool:
    """Return whether a pipeline stage is running on made-up inputs, to learn the shapes of its outputs."""
    names = ("_shape_inference", "_forward_metadata_inference")
    return "torch.distributed.pipelining" in sys.modules and any(f.f_code.co_name in names for f in _stack())


# Compilation


def is_compile_wrapper(module: nn.Module) -> bool:
    """Return whether this is the wrapper that ``torch.compile`` returns for a module."""
    return "_orig_mod" in module._modules


@dataclass(frozen=True)
class CompiledCall:
    """A running call of something that was given to ``torch.compile``."""

    function: Callable[..., Any]  # uncompiled
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    inductor: bool
    cuda_graphs: bool

    def target(self) -> tuple[nn.Module | None, str]:
        """Return the module whose method the function is, if any, and the function's name.

        It looks through decorators. A module's call goes by "forward", and the part that
        ``flex_attention`` compiles by "flex_attention".
        """
        function: Any = self.function
        while not isinstance(function, nn.Module):
            name = getattr(function, "__name__", "")
            if isinstance(owner := getattr(function, "__self__", None), nn.Module):
                return owner, "forward" if name in ("__call__", "_call_impl", "_wrapped_call_impl") else name
            if (
                function := getattr(function, "__wrapped__", None) or getattr(function, "func", None)
            ) is None:
                return None, "flex_attention" if name == "_flex_attention_hop_wrapper" else name
        return function, "forward"


def running_compiled() -> CompiledCall | None:
    """Return the outermost running call of compiled code, if any, even if compilation is turned off."""
    wrappers = [frame for frame in _stack() if _is_compile_wrapper(frame)]
    return _compiled_call(wrappers[-1]) if wrappers else None


@contextmanager
def around_compiled_calls(around: Callable[[CompiledCall], AbstractContextManager[object]]) -> Iterator[None]:
    """Run each outermost compiled call inside ``around(call)``, which Dynamo neither traces nor guards on.

    Dynamo's wrapper calls two functions of its module while tracing is off: the first once it has decided to
    compile, and the second just before the call and again just after it.
    """
    dynamo: Any = import_module("torch._dynamo.eval_frame")
    first, second = dynamo._is_skip_guard_eval_unsafe_stance, dynamo._maybe_set_eval_frame
    local = threading.local()

    def enter() -> Any:
        if not vars(local) and _is_compile_wrapper(frame := sys._getframe(1)):
            (context := around(_compiled_call(frame))).__enter__()
            vars(local).update(frame=frame, context=context, began=False, handled=sys.exception())
        return first()

    def switch(callback: Any) -> Any:
        if vars(local).get("frame") is sys._getframe(1):
            if local.began:
                context, error = local.context, None if sys.exception() is local.handled else sys.exception()
                try:
                    context.__exit__(error and type(error), error, error and error.__traceback__)
                finally:
                    vars(local).clear()
            else:
                local.began = True
        return second(callback)

    dynamo.skip_code(switch.__code__)  # it returns with tracing on
    dynamo._is_skip_guard_eval_unsafe_stance, dynamo._maybe_set_eval_frame = enter, switch
    try:
        yield
    finally:
        dynamo._is_skip_guard_eval_unsafe_stance, dynamo._maybe_set_eval_frame = first, second


def compiled_call_site() -> tuple[list[tuple[CodeType, int]], list[nn.Module]]:
    """Return where compiled code now is: its instructions, and the modules that Dynamo has not inlined.

    An instruction is a code object and an offset in bytes. Both lists begin at the outermost call. Dynamo and
    Inductor make new code objects for each graph.
    """
    places, modules = [], []
    frames = list(_stack())
    outermost = max(i for i, frame in enumerate(frames) if _is_compile_wrapper(frame))
    for frame in reversed(frames[:outermost]):
        code = frame.f_code
        if not code.co_filename.startswith(_TORCH):  # whose wrappers differ on a first call
            places.append((code, frame.f_lasti))
        # Reading the variables of generated code would keep its buffers alive.
        if code.co_name.startswith(("forward", "torch_dynamo_resume")) and code.co_filename[0] != "<":
            found = frame.f_locals.get("self", _first_argument(frame))
            modules += [found] if isinstance(found, nn.Module) else []
    return places, modules


class DispatchMode(TorchDispatchMode):
    """Sends ``handle(func, args, kwargs)`` each operator on plain tensors. Compiled code stays compiled."""

    supports_higher_order_operators = True

    def __init__(self, handle: Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]) -> None:
        super().__init__()
        self._handle = handle

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(hasattr(kind, "device_mesh") for kind in types):
            return NotImplemented  # a DTensor comes back as operators on its local tensors
        if any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types):
            return func(*args, **(kwargs or {}))  # above all the fake tensors of a compilation
        return self._handle(func, args, kwargs or {})


def _is_compile_wrapper(frame: FrameType) -> bool:
    """Return whether this frame is Dynamo's wrapper around a compiled function."""
    return frame.f_code.co_name == "compile_wrapper" and "_dynamo" in frame.f_code.co_filename


def _compiled_call(frame: FrameType) -> CompiledCall:
    """Describe the call that a frame of Dynamo's wrapper is making."""
    variables = frame.f_locals
    backend, config = variables["callback"], variables["self"].compiler_config
    while hasattr(backend, "_torchdynamo_orig_backend"):
        backend = backend._torchdynamo_orig_backend
    graphs = (config or {}).get("triton.cudagraphs") or getattr(backend, "compiler_name", "") == "cudagraphs"
    return CompiledCall(variables["fn"], variables["args"], variables["kwargs"], bool(config), bool(graphs))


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
    """Call the higher-order operator behind ``flex_attention``."""
    return torch.ops.higher_order.flex_attention(*args)


def indexing_under_vmap() -> AbstractContextManager[Any]:
    """Return a context in which a ``score_mod`` can index tensors with vmapped scalars, as under flex."""
    from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex

    return TransformGetItemToIndex()


# Autograd and activation checkpointing


def in_backward() -> bool:
    """Return whether this thread is running a backward pass."""
    return torch._C._current_graph_task_id() != -1


def running_backward_node() -> Any:
    """Return the autograd node whose backward is running, or None."""
    return torch._C._current_autograd_node()


def running_functions(module: nn.Module) -> tuple[list[Any], bool]:
    """Return the nodes of the autograd Functions now in their forward, and a flag for checkpointing.

    Reentrant checkpointing is such a Function in any library. The flag is whether a checkpoint, reentrant or
    not, began inside the running call of ``module``.
    """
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
    """Return torch's records of the non-reentrant checkpoints that are now in their forward.

    They are found through their saved-tensor hooks, which hold them.
    """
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
    """Return whether the function ``depth`` calls above the one that asks is a torch.nn layer's forward."""
    frame = sys._getframe(depth + 1)
    return frame.f_code.co_name == "forward" and frame.f_globals.get("__package__") == "torch.nn.modules"


def called_from(package: str) -> bool:
    """Return whether any running function belongs to this package."""
    return any(f"{frame.f_globals.get('__name__')}.".startswith(f"{package}.") for frame in _stack())


def locals_of_caller(name: str) -> Mapping[str, Any] | None:
    """Return the variables of the innermost running function of this name, or None."""
    return next((frame.f_locals for frame in _stack() if frame.f_code.co_name == name), None)


def live_instances(cls: type[T]) -> list[T]:
    """Return every instance of a class in the process.

    It looks at every object, and goes by type, since a proxy's ``__class__`` may run code.
    """
    return [found for found in gc.get_objects() if issubclass(type(found), cls)]


def live_instances_by_class_name(matches: Callable[[str], object], *, collect_garbage: bool) -> list[Any]:
    """Return every object in the process whose class has a name that matches.

    An instance refers to its class, so the collector finds them with no Python loop over all objects.
    """
    if collect_garbage:
        gc.collect()
    classes: dict[int, type] = {}
    pending: list[type] = [object]
    while pending:
        if id(cls := pending.pop()) not in classes:
            classes[id(cls)] = cls
            pending += type.__subclasses__(cls)
    wanted = {key: cls for key, cls in classes.items() if matches(cls.__name__)}
    return [found for found in gc.get_referrers(*wanted.values()) if id(type(found)) in wanted]


def _stack() -> Iterator[FrameType]:
    """Yield the frames of the callers of the function that iterates, the innermost first.

    That function's own frame is left out, since to hold it would make a reference cycle.
    """
    frame = sys._getframe(1).f_back
    while frame is not None:
        yield frame
        frame = frame.f_back


def _first_argument(frame: FrameType) -> Any:
    """Return the value of a running function's first parameter, or None if it has none."""
    return frame.f_locals.get(frame.f_code.co_varnames[0]) if frame.f_code.co_argcount else None


# Operators

EXPORTED_SDPA = torch.ops.aten.scaled_dot_product_attention.default  # what an exported graph calls
# The back ends of scaled_dot_product_attention, which compiled code calls by name.
SDPA_FLASH = "_scaled_dot_product_flash_attention"
SDPA_KERNELS = (
    SDPA_FLASH,
    "_scaled_dot_product_flash_attention_for_cpu",
    "_scaled_dot_product_efficient_attention",
    "_scaled_dot_product_cudnn_attention",
    "_scaled_dot_product_fused_attention_overrideable",
)
# What xFormers and varlen_attn call. Not every release has the last.
OTHER_KERNELS = (
    "_flash_attention_forward",
    "_efficient_attention_forward",
    "_varlen_attn",
    "_varlen_attn_out",
)
# What follows a functional collective, and returns its result.
COLLECTIVE_WAITS = ("wait_tensor", "_wrap_tensor_autograd")


def inner_call(func: Any, args: tuple[Any, ...], kwargs: Any) -> tuple[Any, tuple[Any, ...], Any]:
    """Return the operator that a call really runs, with its args and kwargs.

    Compiled checkpointing wraps each operator that may draw random numbers.
    """
    if getattr(func, "__name__", "") in ("run_and_save_rng_state", "graphsafe_run_with_rng_state"):
        return args[0], args[1:], {name: value for name, value in kwargs.items() if name != "rng_state"}
    return func, args, kwargs


def operator_schema(func: Any) -> torch.FunctionSchema | None:
    """Return the schema of a ``torch.ops`` overload, or of a packet's default one, and else None."""
    if isinstance(func, torch._ops.OpOverloadPacket):
        func = getattr(func, "default", None)
    return func._schema if isinstance(func, torch._ops.OpOverload) else None
