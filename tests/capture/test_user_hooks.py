"""A replay calls no hook that only looks, and measures the model that the other hooks make."""

import itertools
import logging
import warnings
from collections import Counter, defaultdict
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn.modules import module as global_hooks
from torch.nn.utils import prune

import stabilizer
from stabilizer.capture.replay.hook_source import observer_writes
from tests.capture.test_compiled import Written
from tests.models import Attention, assert_matches, nothing_attached, reference
from tests.qk_clip.clipping import check_each_layer, clip_once

pytestmark = pytest.mark.filterwarnings("error:stabilizer", "ignore:The PyTorch API of nested")
X = torch.randn(2, 6, 16, generator=torch.Generator().manual_seed(0))
tokens, seen, by_name, log = 0, [], defaultdict(list), logging.getLogger("a user's")


def count_tokens(module, args, output):
    global tokens
    tokens += output.shape[0] * output.shape[1]


def gather(name, module, args, output):
    record = {"norm": output.norm().item()}
    record["peaks"] = [part.max() for part in args]
    by_name[name].append(record)
    output.register_hook(seen.append)
    return output


class Meter:
    def __init__(self):
        self.total, self.calls = torch.zeros(()), 0

    def __call__(self, module, args, output):
        self.add(output.detach().abs().mean())

    def add(self, value):
        self.calls += 1
        self.total += value
        log.info("mean %s", value)


def triple(tensor):
    tensor *= 3


def through_a_helper(module, args, output):
    triple(output)


def through_a_view(module, args, output):
    first = output[0]
    first[:, 0] = 0


def through_a_loop(module, args, output):
    for part in (output, *args):
        part.data = part.data * 2


def conditionally(module, args, output):
    if seen:
        output = output * 2
    return output


def reduce(module, args, output):
    torch.distributed.all_reduce(output)


def switch_mode(module, args, output):
    module.eval()


LOOKING = [count_tokens, partial(gather, "a"), Meter(), lambda module, args, output: seen.append(output)]
LOOKING += [lambda module, args, output: print(output.shape)]
LOOKING += [lambda module, args, output: log.info("%s", output.mean())]
LOOKING += [lambda module, args, output: by_name.update({"a": output.detach().cpu()})]
TAKING_PART = [through_a_helper, through_a_view, through_a_loop, conditionally, reduce, switch_mode]
TAKING_PART += [lambda module, args, output: output * 2]
TAKING_PART += [lambda module, args, output: seen.append(output.mul_(2))]
TAKING_PART += [lambda module, args, output: seen.append(torch.mul(output, 2, out=output))]
TAKING_PART += [lambda module, args, output: by_name["edit"](output)]
TAKING_PART += [eval("lambda module, args, output: None")]  # it has no source


@pytest.mark.parametrize("hook", LOOKING + TAKING_PART)
def test_hooks_are_told_apart_by_their_source(hook):
    assert (observer_writes(hook, nn.Linear(2, 2), 2) is None) == (hook in TAKING_PART)


def compiled():
    torch.compiler.reset()
    model = nn.Sequential(Written())
    return model, model[0].qkv, partial(torch.compile(model, backend="eager"), X), {}


def probed():
    model = Attention()
    return model, model.qkv, lambda: model(X.clone().requires_grad_()).sum().backward(), {"qk_clip": 100.0}


def frozen():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 8, batch_first=True), 1)
    model.eval().requires_grad_(False)
    padding = torch.arange(6) >= torch.tensor([[6], [4]])
    return model, model.layers[0].linear1, partial(model, X, src_key_padding_mask=padding), {}


def sample(model, run, **options):
    monitor = stabilizer.AttentionMonitor(model, **options)
    with monitor.watch(0):
        run()
    with warnings.catch_warnings(action="ignore"):
        monitor.update(0)
    return monitor.latest.layers


@pytest.mark.filterwarnings("ignore:Using `torch.compile", "ignore:For backward hooks")
@pytest.mark.parametrize("case", [compiled, probed, frozen])
def test_every_kind_of_hook_prints_as_often_as_without_the_monitor(case, capsys):
    """What is printed cannot be put back, so these hooks are really not called."""

    def hook(module, *_):
        print(type(module).__name__)

    printed = []
    for watched in (False, True):
        model, _, run, options = case()
        with ExitStack() as handles:
            for module in model.modules():
                module.register_forward_pre_hook(hook)
                module.register_forward_hook(hook, with_kwargs=True)
                if case is probed:
                    module.register_full_backward_pre_hook(hook)
                    module.register_full_backward_hook(hook)
            if case is not compiled:  # Dynamo would compile the hook for every class
                handles.enter_context(global_hooks.register_module_forward_hook(hook))
                handles.enter_context(global_hooks.register_module_full_backward_pre_hook(hook))
            if watched:
                assert [one.entropy is not None for one in sample(model, run, **options).values()] == [True]
            else:
                run()
        printed.append(Counter(capsys.readouterr().out.split()))
    assert printed[0] == printed[1] and printed[0]["Linear"] >= 4 and nothing_attached()


@pytest.mark.parametrize("case", [compiled, probed, frozen])
def test_what_a_hook_that_takes_part_keeps_is_put_back(case):
    model, layer, run, options = case()
    calls, state, outputs, total = 0, SimpleNamespace(calls=0), [], torch.zeros(())
    layer.calls = 0

    def hook(module, args, output):
        nonlocal calls
        calls += 1
        state.calls += 1
        module.calls += 1
        outputs.append(1)
        total.add_(1)
        return output * 2

    handle = layer.register_forward_hook(hook)
    assert [one.entropy is not None for one in sample(model, run, **options).values()] == [True]
    assert (calls, state.calls, layer.calls, len(outputs), total.item()) == (1, 1, 1, 1, 1)
    assert layer._forward_hooks[handle.id] is hook


def returning(layer):
    layer.register_forward_hook(lambda module, args, output: output * 3)


def in_place(layer):
    layer.register_forward_hook(through_a_helper)


def with_a_flag(layer):
    """The first and the last hook change no tensor, but the second reads what they set."""
    flags = {"scale": 1}
    layer.register_forward_pre_hook(lambda *_: flags.update(scale=3))
    layer.register_forward_hook(lambda module, args, output: output * flags["scale"])
    layer.register_forward_hook(lambda *_: flags.update(scale=1))


@pytest.mark.parametrize("attach", [returning, in_place, with_a_flag])
def test_compiled_code_is_measured_with_the_hooks_that_change_it(attach):
    model, layer, run, _ = compiled()
    q, k, _ = 3 * model[0].split(X)
    attach(layer)
    assert_matches(sample(model, run)["0"], reference(q, k, scale=1))


def test_a_hook_that_feeds_the_models_forward_takes_part():
    class Skip(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.attn, self.features = nn.Linear(16, 16), Written(), []
            self.first.register_forward_hook(partial(keep, self.features))

        def forward(self, x):
            self.first(x)
            return self.attn(self.features.pop())

    def keep(store, module, args, output):
        store.append(output)

    torch.compiler.reset()
    model = Skip()
    layers = sample(model, partial(torch.compile(model, backend="eager"), X))
    assert model.features == []
    q, k, _ = model.attn.split(model.first.forward(X))
    assert_matches(layers["attn"], reference(q, k, scale=1))


def test_a_frozen_layers_own_pre_hook_is_applied_once():
    model = nn.MultiheadAttention(16, 2, batch_first=True).eval().requires_grad_(False)
    model.register_forward_pre_hook(lambda module, args: (2 * args[0],) * 3)
    q, k, _ = (2 * X @ model.in_proj_weight.T).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
    assert_matches(sample(model, partial(model, X, X, X))[""], reference(q, k))


def test_a_global_hook_stays_out_of_the_modules_that_the_fast_path_does_not_call():
    model = nn.TransformerEncoderLayer(16, 2, 8, batch_first=True, norm_first=True)
    model.eval().requires_grad_(False)
    weight = model.self_attn.in_proj_weight
    q, k, _ = (model.norm1(X) @ weight.T).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
    with global_hooks.register_module_forward_hook(lambda m, _, out: 3 * out if m is model.norm1 else None):
        assert_matches(sample(model, partial(model, X))["self_attn"], reference(q, k))


@pytest.mark.filterwarnings("ignore:`torch.nn.utils.weight_norm`")
@pytest.mark.parametrize(
    "attach",
    [returning, in_place, nn.utils.weight_norm, partial(prune.l1_unstructured, name="weight", amount=0.05)],
)
def test_qk_clip_probes_with_the_hooks_that_compute(attach):
    torch.manual_seed(0)
    model = Attention()
    attach(model.qkv)
    assert check_each_layer(model, partial(model, X)) == {}


def test_a_hook_that_normalises_the_queries_is_seen_by_qk_clip():
    model = Attention()
    model.qkv.register_forward_hook(lambda module, args, output: output / output.norm(dim=-1, keepdim=True))
    with pytest.raises(ValueError, match="no layer to act on"):
        clip_once(model, partial(model, X), 0.001)


def test_a_layer_that_draws_from_an_iterator_loses_nothing_to_a_probe():
    class Drawing(Attention):
        def forward(self, x):
            return super().forward(x * next(self.scales))

    model = Drawing()
    model.scales = itertools.count(1)
    with pytest.raises(ValueError, match="takes items from an iterator"):
        clip_once(model, partial(model, X), 0.1)
    assert next(model.scales) == 2


def test_the_search_for_rope_calls_no_hook():
    model, calls = nn.Sequential(nn.Embedding(5, 16), Attention()), []
    model.register_buffer("inv_freq", torch.ones(4))
    model[0].register_forward_hook(lambda module, args, output: calls.append(args[0].shape))
    with stabilizer.heads.describe(model):
        model(torch.randint(5, (1, 40)))
    assert calls == [(1, 40)]
