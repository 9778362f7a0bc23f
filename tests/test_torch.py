"""What the library assumes of torch's private names. A failure here says which one a release has changed."""

import ast
import copy
import itertools
import subprocess
import sys
from collections import OrderedDict, namedtuple
from contextlib import contextmanager, nullcontext
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd.function import BackwardCFunction
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.attention.flex_attention import flex_attention
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from stabilizer import _torch

ROOT = Path(__file__).parents[1]


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args, **kwargs):
        return self.function(*args, **kwargs)


def test_step_hooks_can_be_moved_next_to_the_step():
    optimizer, calls = torch.optim.SGD(nn.Linear(1, 1).parameters(), 0.1), []
    pre = optimizer.register_step_pre_hook(lambda *_: calls.append("inner pre"))
    optimizer.register_step_pre_hook(lambda *_: calls.append("outer pre"))
    optimizer.register_step_post_hook(lambda *_: calls.append("outer post"))
    post = optimizer.register_step_post_hook(lambda *_: calls.append("inner post"))
    _torch.move_step_hooks_inward(optimizer, pre, post)
    optimizer.step()
    assert calls == ["outer pre", "inner pre", "inner post", "outer post"]


def test_a_step_hook_can_be_moved_before_all_others():
    optimizer, calls = torch.optim.SGD([torch.ones(1, requires_grad=True)]), []
    optimizer.register_step_pre_hook(lambda *_: calls.append("earlier"))
    _torch.move_step_hook_outward(
        optimizer, optimizer.register_step_pre_hook(lambda *_: calls.append("moved"))
    )
    optimizer.step()
    assert calls == ["moved", "earlier"]


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.SGD, torch.optim.Adagrad])
def test_an_optimizer_that_skips_on_its_device_obeys_found_inf(kind):
    weight = torch.ones(2, requires_grad=True)
    assert not _torch.skips_on_device(kind([weight]))
    optimizer, weight.grad = kind([weight], fused=True), torch.ones(2)
    optimizer.found_inf = torch.tensor(1.0)
    optimizer.step()
    assert _torch.skips_on_device(optimizer) and weight.tolist() == [1, 1]


def test_a_scaled_loss_has_its_scalers_own_tensor_as_a_factor():
    scaler, loss = torch.amp.GradScaler("cpu"), torch.ones(2, requires_grad=True).sum()
    assert _torch.loss_scale(scaler) is None and _torch.scalar_factor(loss * 2) is None
    for scaled in (scaler.scale(loss), scaler.scale(loss) / 4):
        assert _torch.scalar_factor(scaled) is _torch.loss_scale(scaler) is not None


def test_a_caller_is_known_by_its_package():
    assert (
        Calls(lambda: _torch.called_from("torch.nn"))() and not Calls(lambda: _torch.called_from("torch.n"))()
    )


def test_the_innermost_step_hooks_stay_inside_those_that_are_moved_later():
    optimizer, calls = torch.optim.SGD([torch.ones(1, requires_grad=True)]), []
    inner, outer = (
        (
            optimizer.register_step_pre_hook(lambda *_, name=name: calls.append(f"{name} pre")),
            optimizer.register_step_post_hook(lambda *_, name=name: calls.append(f"{name} post")),
        )
        for name in ("inner", "outer")
    )
    _torch.keep_step_hooks_innermost(optimizer, *inner)
    _torch.move_step_hooks_inward(optimizer, *outer)
    optimizer.step()
    assert calls == ["outer pre", "inner pre", "inner post", "outer post"]


def test_a_parents_step_is_known_to_be_nested():
    class Child(torch.optim.SGD):
        def step(self):
            super().step()

    weights, found = [torch.ones(1, requires_grad=True)], []
    torch.optim.SGD(weights)
    (optimizer := Child(weights)).register_step_pre_hook(
        lambda own, *_: found.append(_torch.is_nested_step(own))
    )
    optimizer.step()
    assert found == [False, True]


def test_lists_of_tensors_are_changed_in_place_and_sparse_rows_are_listed_as_they_came():
    own, others = [torch.ones(2), torch.ones(1)], [torch.full((2,), 3.0), torch.full((1,), 5.0)]
    for change, expected in ((_torch.foreach_add_, 6), (_torch.foreach_sub_, 1), (_torch.foreach_copy_, 5)):
        change(own, others)
        assert own[1].item() == expected
    (table := torch.nn.Embedding(4, 2, sparse=True))(torch.tensor([3, 1, 3])).sum().backward()
    assert _torch.sparse_indices(table.weight.grad).tolist() == [[3, 1, 3]]


def test_trees_are_walked_through_the_usual_containers():
    Pair, x = namedtuple("Pair", "a b"), torch.ones(1)
    tree = ([1, None], {"k": Pair(x, "s")})
    assert _torch.tree_leaves(tree) == [1, None, x, "s"]
    assert _torch.tree_map(type, tree) == ([int, type(None)], {"k": Pair(torch.Tensor, str)})
    assert _torch.tree_map_only(torch.Tensor, len, tree) == ([1, None], {"k": Pair(1, "s")})


def test_function_modes_are_listed_innermost_last():
    class Mode(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return func(*args, **kwargs or {})

    with Mode() as outer, Mode() as inner:
        assert _torch.function_modes() == [outer, inner]
    assert _torch.function_modes() == []


def test_dispatch_modes_are_seen_and_suspended():
    class Counts(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.count += 1
            return func(*args, **kwargs or {})

    x = torch.ones(1)
    with Counts() as mode:
        assert _torch.has_dispatch_modes()
        with _torch.without_dispatch_modes():
            x.sin()
        x.cos()
    assert mode.count == 1 and not _torch.has_dispatch_modes()


def test_subclass_overrides_are_suspended():
    x = torch.ones(1).as_subclass(type("Marked", (torch.Tensor,), {}))
    with _torch.without_subclass_overrides():
        assert type(x + 1) is torch.Tensor
    assert type(x + 1) is type(x)


@pytest.mark.parametrize("transform", [torch.vmap, torch.func.grad, None])
def test_func_transforms_are_seen(transform):
    def function(x):
        seen.append((_torch.in_func_transform(), _torch.is_func_transformed(x)))
        return x.sum()

    seen = []
    (transform(function) if transform else function)(torch.ones(2))
    assert seen == [(transform is not None,) * 2]


def test_the_version_counts_changes_in_place():
    x = nn.Parameter(torch.ones(2))
    versions = [_torch.version(x)]
    x.sum().backward()
    assert _torch.version(x) == versions[0]
    x.detach()[0].add_(1)
    versions.append(_torch.version(x))
    torch.optim.SGD([x]).step()
    assert versions[0] < versions[1] < _torch.version(x)
    with torch.inference_mode():
        assert _torch.version(torch.ones(1)) is None


@pytest.fixture
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def fsdp1(module):
    return FullyShardedDataParallel(module, device_id=torch.device("cpu"))


@pytest.mark.filterwarnings("ignore:FSDP")
def test_wrappers_hold_their_module_under_these_names(one_rank):
    wrappers = [wrap(nn.Linear(2, 2)) for wrap in (torch.compile, fsdp1, checkpoint_wrapper)]
    assert tuple(name for wrapper in wrappers for name, _ in wrapper.named_children()) == _torch.WRAPPER_NAMES


@pytest.mark.filterwarnings("ignore:FSDP")
@pytest.mark.parametrize("shard", [fsdp1, lambda m: fully_shard(m, mesh=init_device_mesh("cpu", (1,)))])
def test_fsdp_marks_the_layers_that_it_shards(shard, one_rank):
    layer = nn.Linear(2, 2)
    assert not _torch.is_managed_by_fsdp(layer)
    shard(nn.Sequential(layer))
    assert _torch.is_managed_by_fsdp(layer)


@pytest.mark.parametrize("sizes", [{}, {"kdim": 4, "vdim": 4}, {"kdim": 6}, {"vdim": 6}])
def test_a_packed_projection_is_told_from_separate_ones(sizes):
    layer = nn.MultiheadAttention(4, 2, **sizes)
    assert _torch.has_packed_projection(layer) == (layer.in_proj_weight is not None)


def test_format_versions_reach_the_layer_that_loads():
    layer, seen = nn.BatchNorm1d(2), []
    layer.register_load_state_dict_pre_hook(lambda _, state, prefix, metadata, *rest: seen.append(metadata))
    state = OrderedDict(layer.state_dict().items())
    layer.load_state_dict(state)
    _torch.copy_format_versions(layer.state_dict(), state)
    layer.load_state_dict(state)
    assert ["version" in metadata for metadata in seen] == [False, True]


def test_the_global_hook_gets_kwargs_survives_errors_and_leaves_nothing():
    module, seen = Calls(lambda x, *, by: x // by), []
    with _torch.global_forward_hook(lambda _, *rest: seen.append(rest)):
        module(6, by=2)
        with pytest.raises(ZeroDivisionError):
            module(6, by=0)
    assert seen == [((6,), {"by": 2}, 3), ((6,), None)]
    assert not nn.modules.module._has_any_global_hook()


def compiled_module(how):
    """Its result says whether it ran compiled."""
    torch.compiler.reset()
    module = Calls(lambda x: x + torch.compiler.is_compiling())
    return (
        torch.compile(module, backend="eager")
        if how == "wrapped"
        else module.compile(backend="eager") or module
    )


@pytest.mark.parametrize("how", ["wrapped", "in place"])
def test_compiles_wrapper_is_recognised(how):
    module, plain = compiled_module(how), nn.Sequential(compiled_module(how))
    assert _torch.is_compile_wrapper(module) == (how == "wrapped") and not _torch.is_compile_wrapper(plain)


@pytest.mark.parametrize(
    ("options", "inductor", "graphs"),
    [
        ({"backend": "eager"}, False, False),
        ({"backend": "cudagraphs"}, False, True),
        ({}, True, False),
        ({"mode": "reduce-overhead"}, True, True),
    ],
)
def test_a_compiled_call_is_found_on_the_stack_while_compilation_is_off(options, inductor, graphs):
    def ask(*args, **kwargs):
        return _torch.running_compiled()

    with torch.compiler.set_stance("force_eager"):
        assert torch.compile(ask, **options)(1, x=2) == _torch.CompiledCall(
            ask, (1,), {"x": 2}, inductor, graphs
        )
    assert ask() is None


@pytest.mark.parametrize("fails", [False, True])
def test_the_outermost_compiled_call_runs_inside_a_context_that_dynamo_does_not_see(fails):
    @contextmanager
    def around(call):
        order.append(call.function)
        try:
            with _torch.DispatchMode(lambda func, args, kwargs: order.append(func) or func(*args, **kwargs)):
                yield
        except IndexError:
            order.append("failed")
            raise
        order.append("done")

    def outer(x, index):
        torch._dynamo.graph_break()
        return inner(x)[index]

    torch.compiler.reset()
    order, counter = [], CompileCounterWithBackend("aot_eager")
    inner = torch.compile(lambda x: x.sin(), backend=counter)
    compiled, x = torch.compile(outer, backend=counter), torch.ones(2)
    compiled(x, torch.tensor([0]))
    frames, index = counter.frame_count, torch.tensor([5 * fails])
    with _torch.around_compiled_calls(around), pytest.raises(IndexError) if fails else nullcontext():
        compiled(x, index)
    assert order == [
        outer,
        torch.ops.aten.sin.default,
        torch.ops.aten.index.Tensor,
        "failed" if fails else "done",
    ]
    compiled(x, index * 0)
    assert (counter.frame_count, len(order)) == (frames, 4)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_what_was_compiled_is_known():
    own, torchs, in_place, targets = Calls(torch.cos), nn.Identity(), nn.Identity(), []
    in_place.compile(backend="eager")
    with _torch.around_compiled_calls(lambda call: nullcontext(targets.append(call.target()))):
        for function in (own, own.forward, torchs, torch.sin):
            torch.compile(function, backend="eager")(torch.zeros(()))
        in_place(torch.zeros(()))
        flex_attention(*torch.randn(3, 1, 1, 4, 16))
    modules = [(module, "forward") for module in (own, own, torchs)]
    assert targets == [*modules, (None, "sin"), (in_place, "forward"), (None, "flex_attention")]


def test_a_site_tells_graphs_calls_and_modules_apart():
    class Twice(nn.Module):
        def forward(self, x):
            return x.sin().sin()

    def note(func, args, kwargs):
        places, modules = _torch.compiled_call_site()
        sites.append((tuple((id(code), offset) for code, offset in places), *modules))
        return func(*args, **kwargs)

    sites, module, inputs = [], Twice(), [torch.ones(2), torch.ones(2), torch.ones(2, 2)]
    compiled = torch.compile(module, backend="aot_eager")
    with _torch.around_compiled_calls(lambda call: _torch.DispatchMode(note)):
        for x in inputs:
            compiled(x)
    assert sites[:2] == sites[2:4] and len(set(sites)) == 4 and {site[1:] for site in sites} == {(module,)}


def test_a_replica_is_known_by_its_original():
    module = nn.Linear(2, 2)
    replica = module._replicate_for_data_parallel()
    assert _torch.is_replica(replica) and not _torch.is_replica(module)
    assert (
        _torch.replica_key(replica) == _torch.replica_key(module) != _torch.replica_key(copy.deepcopy(module))
    )


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_passes_through_its_operator():
    def handle(*args):
        seen.append(args)
        return _torch.flex_operator(*args)

    def doubled(score, b, h, i, j):
        return 2 * score

    (q, k, v), seen = torch.randn(3, 1, 2, 5, 16), []
    with torch.compiler.set_stance("force_eager"), torch.no_grad():
        with _torch.divert_flex_operator(handle):
            result = flex_attention(q, k, v, doubled, scale=0.3)
        flex_attention(q, k, v)
    [(query, key, value, score_mod, block_mask, scale, _)] = seen
    torch.testing.assert_close((query, key, value, result), (q, k, v, (0.6 * q @ k.mT).softmax(-1) @ v))
    assert (score_mod, scale) == (doubled, 0.3) and block_mask[-1](*torch.zeros(4, dtype=torch.int))


def test_a_tensor_can_be_indexed_under_vmap():
    table = torch.arange(6).view(2, 3)
    with _torch.indexing_under_vmap():
        found = torch.vmap(lambda i: table[i][i + 1])(torch.tensor([1, 0]))
    assert found.tolist() == [5, 1]


def test_backward_and_its_running_node_are_seen():
    def look(*_):
        seen.append((_torch.in_backward(), _torch.running_backward_node()))

    y, seen = torch.ones((), requires_grad=True).sin(), []
    y.grad_fn.register_prehook(look)
    look()
    y.backward()
    assert seen == [(False, None), (True, y.grad_fn)]


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("inside", [True, False])
def test_checkpoints_are_found_on_the_stack(reentrant, inside):
    def look(x):
        seen.append(_torch.running_functions(module))
        return x.sin()

    def checkpointed(function):
        return lambda x: checkpoint(function, x, use_reentrant=reentrant)

    module, seen = Calls(checkpointed(look) if inside else look), []
    y = (module if inside else checkpointed(module))(torch.ones(1, requires_grad=True))
    assert seen == [([y.grad_fn] if reentrant else [], inside)]
    assert isinstance(y.grad_fn, BackwardCFunction) == reentrant


def test_nested_checkpoints_are_found_under_other_hooks_which_stay():
    def look(x):
        with torch.autograd.graph.saved_tensors_hooks(lambda t: packed.append(t) or t, lambda t: t):
            found.extend(_torch.running_checkpoints())
            return x.sin()

    found, packed, x = [], [], torch.ones(1, requires_grad=True)
    checkpoint(lambda x: checkpoint(look, x, use_reentrant=False), x, use_reentrant=False)
    assert len(set(found)) == len(found) == 2 and any(tensor is x for tensor in packed)
    assert _torch.running_checkpoints() == []


def test_recomputation_is_diverted():
    def handle(recompute, *args):
        order.append("diverted")
        return recompute(*args)

    def function(x):
        order.append("run")
        if not _torch.in_backward():
            _torch.divert_recomputation(*_torch.running_checkpoints(), handle)
        return x.sin()

    order, x = [], torch.zeros((), requires_grad=True)
    checkpoint(function, x, use_reentrant=False).backward()
    assert order == ["run", "diverted", "run"] and x.grad == 1


def test_the_forward_of_a_torch_layer_is_told_from_other_readers():
    class Layer(nn.Linear):
        bias = property(lambda self: seen.append(_torch.called_by_torch_forward(1)))

        def register_parameter(self, name, parameter):
            return None if name == "bias" else super().register_parameter(name, parameter)

    seen = []
    layer = Layer(2, 2, bias=False)
    seen.clear()
    layer(torch.ones(2))
    Calls(getattr)(layer, "bias")
    assert seen == [True, False]


def test_the_innermost_caller_of_a_name_shows_its_variables():
    def descend(depth):
        return descend(depth - 1) if depth else (lambda: _torch.locals_of_caller("descend"))()

    assert descend(2)["depth"] == 0 and _torch.locals_of_caller("descend") is None


def test_optimizers_are_found_on_the_heap():
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))])
    assert optimizer in _torch.live_instances(torch.optim.Optimizer)


# nn.Module's protocol for subclasses, which the library uses in place.
PROTOCOL = {
    "_parameters",
    "_buffers",
    "_modules",
    "_apply",
    "_get_name",
    "_save_to_state_dict",
    "_load_from_state_dict",
}


def test_a_module_reads_its_members_from_three_dicts():
    module, weight, buffer, child = nn.Module(), nn.Parameter(torch.ones(1)), torch.ones(1), nn.Identity()
    module._parameters["weight"], module._buffers["buffer"], module._modules["child"] = weight, buffer, child
    assert module.weight is weight and module.buffer is buffer and module.child is child
    assert list(module.state_dict()) == ["weight", "buffer"]


def test_a_subclass_can_take_over_naming_casting_saving_and_loading():
    class Layer(nn.Linear):
        def _get_name(self):
            return "Renamed"

        def _apply(self, fn, recurse=True):
            return super()._apply(lambda tensor: fn(tensor) if tensor.ndim == 2 else tensor, recurse)

        def _save_to_state_dict(self, destination, prefix, keep_vars):
            super()._save_to_state_dict(destination, prefix, keep_vars)
            destination[prefix + "extra"] = torch.ones(1)

        def _load_from_state_dict(self, state_dict, prefix, *args):
            if state_dict.pop(prefix + "extra") != 1:
                args[-1].append("refused")
            super()._load_from_state_dict(state_dict, prefix, *args)

    model = nn.Sequential(Layer(2, 2)).half()
    assert "Renamed" in repr(model)
    assert (model[0].weight.dtype, model[0].bias.dtype) == (torch.half, torch.float)
    model.load_state_dict(state := model.state_dict())
    assert "0.extra" in state
    with pytest.raises(RuntimeError, match="refused"):
        model.load_state_dict(state | {"0.extra": torch.zeros(1)})


def test_it_imports_neither_dynamo_nor_the_library():
    script = (
        f"import runpy, sys; runpy.run_path({_torch.__file__!r}); "
        "print({'torch._dynamo', 'stabilizer'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


STACK_AND_HEAP = {"_getframe", "currentframe", "walk_stack", "extract_stack", "f_back", "gc"}
NOT_TORCH = {
    *("_replace", "_fields", "_asdict"),  # named tuples
    *("_checkpoint_io", "_last_checkpoint_saved", "_last_global_step_saved"),  # Lightning
    *("_get_output_dir", "_stabilizer"),  # the Trainer, and our mark on it
    *("__min", "__max"),  # the ends of column names in wandb's exports
    "_base_optimizer",  # wrappers of optimizers
    *(
        "_attn_implementation",
        "_flash_attn_forward",
        "_flash_attn_varlen_forward",
    ),  # transformers, flash-attn
    *("_FabricModule", "_forward_module", "_original_module"),
    *("_raw", "_like"),  # endings of names
}


def is_private(name):
    return name.isidentifier() and name.startswith("_") and not name.endswith("__") and name != "_"


def defined_names(tree):
    """What the source itself defines, or assigns on ``self``."""
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield from [node.attr] if ast.unparse(node.value) == "self" else []


def foreign_names(tree, own):
    """Private names that are not ``own``, as imports, attributes, keywords or strings, and stack walks."""
    of_torch = {*dir(torch.Tensor), *dir(nn.MultiheadAttention(1, 1)), *_torch.WRAPPER_NAMES}
    allowed = (own - of_torch) | PROTOCOL | NOT_TORCH | {"_torch"}
    formatted = {part for node in ast.walk(tree) if isinstance(node, ast.JoinedStr) for part in node.values}
    for node in ast.walk(tree):
        names = []
        if isinstance(node, ast.Import | ast.ImportFrom):
            paths = [getattr(node, "module", None) or "", *(alias.name for alias in node.names)]
            names = ".".join(paths).split(".")
        elif isinstance(node, ast.Attribute):
            names = [node.attr]
            if ast.unparse(node) in ("inspect.stack", "torch.ops") or node.attr.endswith("_hop"):
                yield ast.unparse(node)
        elif isinstance(node, ast.keyword):
            names = [node.arg or ""]
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in formatted:
            names = node.value.split(".")
        yield from (n for n in names if n in STACK_AND_HEAP or (is_private(n) and n not in allowed))


@pytest.mark.parametrize(
    "source",
    [
        "torch._C.something()",
        "from torch.utils._pytree import tree_map",
        "from torch.overrides import _get_current_function_mode",
        "import torch._dynamo",
        "import_module('torch._dynamo')",
        "weight._version",
        "getattr(layer, '_is_fsdp_managed_module')",
        "vars(module).update(_compiled_call_impl=None)",
        "module.flex_attention_hop = None",
        "sys._getframe(3)",
        "inspect.currentframe()",
        "from traceback import walk_stack",
        "import gc",
    ],
)
def test_the_scan_catches(source):
    assert list(foreign_names(ast.parse(source), own={"_version"}))


def test_no_other_file_uses_a_private_name_the_stack_or_the_heap():
    library = ROOT / "stabilizer"
    trees = {
        path.relative_to(library).as_posix(): ast.parse(path.read_text(encoding="utf-8"))
        for path in library.rglob("*.py")
    }
    del trees["_torch.py"]
    own = {name for tree in trees.values() for name in defined_names(tree)}
    found = {path: set(foreign_names(tree, own)) for path, tree in trees.items()}
    found["integrations/huggingface.py"] -= STACK_AND_HEAP  # It finds its Trainer on the stack.
    assert {path: names for path, names in found.items() if names} == {}


@pytest.mark.parametrize("name", [*_torch.SDPA_KERNELS, *_torch.OTHER_KERNELS[:-1]])
def test_torchs_attention_kernels_have_these_names(name):
    import torch.nn.attention.varlen

    operator = getattr(torch.ops.torch_attn if "varlen" in name else torch.ops.aten, name)
    assert [argument.name for argument in _torch.operator_schema(operator).arguments[:2]] == ["query", "key"]


def test_an_operator_has_a_schema_as_a_packet_and_as_an_overload():
    for func in (torch.ops.aten.tril, torch.ops.aten.tril.default):
        schema = _torch.operator_schema(func)
        assert schema.name == "aten::tril"
        assert [(a.name, a.default_value) for a in schema.arguments] == [("self", None), ("diagonal", 0)]
    assert _torch.operator_schema(torch.tril) is None


def test_operators_are_found_inside_the_wrappers_of_random_state():
    ops, sine, x = torch._prims.rng_prims, torch.ops.aten.sin.default, torch.ones(1)
    assert _torch.inner_call(sine, (x,), {}) == (sine, (x,), {})
    assert _torch.inner_call(ops.run_and_save_rng_state, (sine, x), {}) == (sine, (x,), {})
    assert _torch.inner_call(ops.graphsafe_run_with_rng_state, (sine, x), {"rng_state": 0}) == (
        sine,
        (x,),
        {},
    )


def test_forward_hooks_are_listed_with_the_number_of_their_arguments():
    layer, seen = nn.Identity(), []

    def hook(_, *rest):
        seen.append(len(rest))

    for with_kwargs in (False, True):
        layer.register_forward_pre_hook(hook, with_kwargs=with_kwargs)
        layer.register_forward_hook(hook, with_kwargs=with_kwargs)
    with nn.modules.module.register_module_forward_pre_hook(hook), _torch.global_forward_hook(hook):
        layer(1)
        listed = [[count for _, _, count in _torch.forward_hooks(owner)] for owner in (None, layer)]
    assert listed == [[1, 3], [1, 2, 2, 3]] and seen == [1, 1, 2, 3, 2, 3]


def test_no_backward_hook_fires_once_the_tables_are_empty():
    layer, seen = nn.Linear(2, 2), []
    layer.register_full_backward_hook(lambda *_: seen.append(1))
    layer.register_full_backward_pre_hook(lambda *_: seen.append(1))
    nn.modules.module.register_module_full_backward_pre_hook(lambda *_: seen.append(1))
    tables = _torch.backward_hook_tables(layer) + _torch.backward_hook_tables(None)
    assert list(map(len, tables)) == [1, 1, 1, 0]
    for table in tables:
        table.clear()
    layer(torch.ones(2, requires_grad=True)).sum().backward()
    assert not seen


def test_a_module_can_be_prepared_before_its_call_reads_its_hooks():
    layer = nn.Identity()
    with _torch.before_module_calls(lambda module: module.register_forward_pre_hook(lambda *_: 2)):
        assert layer(1) == 2
    assert nn.Identity()(1) == 1


def test_registered_tables_hold_parameters_buffers_and_children():
    layer = nn.BatchNorm1d(2)
    layer.child = nn.Identity()
    assert [next(iter(table)) for table in _torch.registered(layer)] == ["weight", "running_mean", "child"]


@pytest.mark.parametrize("device", ["cpu", "cuda"])  # the settings exist without a GPU too
@pytest.mark.parametrize("settings", [*itertools.product(["none", "ieee", "tf32"], repeat=3)], ids="-".join)
def test_full_precision_leaves_each_level_of_the_setting_as_it_was(device, settings):
    backend = "cuda" if device == "cuda" else "mkldnn"
    levels = ("generic", "all"), (backend, "all"), (backend, "matmul")
    matmul = getattr(torch.backends, backend).matmul

    def responses(context):
        """What matrix products use afterwards, and after a change at each level above."""
        for level, value in zip(levels, settings, strict=True):
            torch._C._set_fp32_precision_setter(*level, value)
        with context:
            during = matmul.fp32_precision
        found = [matmul.fp32_precision]
        for level, value in itertools.product(levels[:2], ["ieee", "tf32"]):
            torch._C._set_fp32_precision_setter(*level, value)
            found.append(matmul.fp32_precision)
        return during, found

    try:
        during, found = responses(_torch.full_precision_matmul(torch.device(device)))
        assert during != "tf32" and found == responses(nullcontext())[1]
    finally:
        for level in levels:
            torch._C._set_fp32_precision_setter(*level, "none")


def test_the_operator_that_waits_for_a_collective_has_a_known_name():
    schema = _torch.operator_schema(torch.ops._c10d_functional.wait_tensor)
    assert "c10d_functional" in schema.name and schema.name.endswith(_torch.COLLECTIVE_WAITS)
