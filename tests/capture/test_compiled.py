"""Compiled code stays compiled: it trains bit for bit as unwatched, and is measured under its real names."""

import copy
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import stabilizer
from stabilizer.capture import compiled
from tests.capture import stand_ins  # noqa: F401  (defines the operators)
from tests.integrations import harness
from tests.integrations.loops import Run
from tests.models import Attention, Tiny, batches, nothing_attached

pytestmark = pytest.mark.filterwarnings("error:stabilizer")
NAMES = ["blocks.0.attn", "blocks.1.attn"]


@pytest.fixture(autouse=True)
def replays():
    with mock.patch.object(compiled, "replay", side_effect=compiled.replay) as counted:
        yield counted
    assert nothing_attached()


def graphs():
    return counters["stats"]["unique_graphs"]


def whole(model, compile):
    return compile(model)


def in_place(model, compile):
    model.compile(**compile.keywords)
    return model


def forward(model, compile):
    model.forward = compile(model.forward)
    return model


def function(model, compile):
    return compile(lambda tokens: 2 * model(tokens) / 2)


def by_block(model, compile):
    model.blocks = nn.ModuleList(map(compile, model.blocks))
    return model


def kernel(model, compile):
    """A helper that each layer calls."""
    attend = compile(lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2))
    for attention in (block.attn for block in model.blocks):
        attention.forward = lambda x, mask, a=attention: a.out(attend(*a.split(x)).flatten(2))
    return model


def train(build, how, *, watched, data=None, monitors=1, every=1, first=0, **options):
    """The weights, the graphs compiled, and at each sample the layers beside those of an uncompiled copy."""
    torch.compiler.reset()
    torch.manual_seed(0)
    model, plain, before = build(), build(), graphs()
    run = how(model, partial(torch.compile, **{"backend": "aot_eager"} | options))
    optimizer, samples = torch.optim.AdamW(model.parameters(), 0.01), []
    watchers = [stabilizer.AttentionMonitor(model, every_n_steps=every) for _ in range(monitors)]
    for step, batch in enumerate(data or batches(4)):
        watching = [monitor.watch(step) for monitor in watchers] if watched and step >= first else []
        for context in watching:
            context.__enter__()
        run(batch).backward()
        for context in watching:  # in the order in which they began, as callbacks do
            context.__exit__(None, None, None)
        for monitor in watchers if watching else ():
            monitor.update(step)
            if monitor.latest.step == step:
                plain.load_state_dict({k.replace("_orig_mod.", ""): v for k, v in model.state_dict().items()})
                with torch.random.fork_rng(), torch.no_grad(), stabilizer.measure(plain) as expected:
                    plain(batch)
                samples.append((monitor.latest.layers, expected))
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict(), graphs() - before, samples


def assert_unchanged(build, how, **options):
    plain, compiled_graphs, _ = train(build, how, watched=False, **options)
    weights, watched_graphs, samples = train(build, how, watched=True, **options)
    torch.testing.assert_close(weights, plain, atol=0, rtol=0)
    assert watched_graphs == compiled_graphs > 0
    return samples


def assert_measured(build, how, *, atol=1e-4, **options):
    samples = assert_unchanged(build, how, **options)
    for layers, expected in samples:
        assert expected and sorted(layers) == sorted(expected)
        for name, stats in layers.items():
            torch.testing.assert_close(vars(stats), vars(expected[name]), atol=atol, rtol=0)
    return list(samples[-1][0])


@pytest.mark.parametrize("how", [whole, in_place, forward, function, by_block, kernel])
def test_each_way_to_compile_is_measured_in_its_one_run(how, replays):
    assert assert_measured(Tiny, how, fullgraph=True) == NAMES
    assert replays.call_count == (2 if how in (by_block, kernel) else 1)  # to learn the names


def test_sigma_reparam():
    assert assert_measured(lambda: stabilizer.sigma_reparam(Tiny()), whole, fullgraph=True) == NAMES


@pytest.mark.parametrize("backend", ["inductor", "eager"])
def test_other_back_ends_with_dropout(backend, replays):
    def build():
        model = Tiny(0.1)
        for block in model.blocks:
            block.attn.dropout = 0.0  # a CPU has no fused kernel with it
        return model

    assert assert_measured(build, whole, backend=backend, atol=0.3) == NAMES
    assert replays.call_count == 1


def test_code_that_was_compiled_before_the_monitor_came_and_two_monitors(replays):
    assert assert_measured(Tiny, function, first=2, monitors=2) == NAMES
    assert replays.call_count == 1


def test_a_new_shape_is_learned_once(replays):
    data = [batches(1, length=length)[0] for length in (9, 12, 14, 7, 11)]
    data = [batch[1:] for batch in data]  # Dynamo makes fake views of these, under our dispatch mode
    assert assert_measured(Tiny, whole, data=data) == NAMES
    assert replays.call_count == 2  # Dynamo's static graph, and its dynamic one


@pytest.mark.parametrize("how", [whole, by_block])
def test_activation_checkpointing_counts_each_call_once(how):
    class Checkpointed(Tiny):
        def run(self, block, x):
            return checkpoint(block, x, use_reentrant=False)

    assert assert_measured(Checkpointed, how) == NAMES


def test_a_graph_break_in_every_block_and_layerdrop():
    class Skipping(Tiny):
        def run(self, block, x):
            torch._dynamo.graph_break()
            return x if x.shape[1] % 3 == list(self.blocks).index(block) else block(x)

    data = [batches(1, length=length)[0] for length in (7, 8, 9, 7, 8, 9)]
    assert assert_measured(partial(Skipping, layers=3), whole, data=data) == NAMES


def test_branches_that_share_a_graph_or_run_in_another_order_keep_their_names():
    class Towers(Tiny):
        def forward(self, tokens):
            x = self.embed(tokens)
            return sum(block(x).square().mean() for block in self.blocks)

    def backwards(graph, inputs):
        """A compiler that runs the second tower first."""
        nodes = list(graph.graph.nodes)
        first, second = (n for n in nodes if n.target is F.scaled_dot_product_attention)
        late = {first}
        for node in nodes[nodes.index(first) : nodes.index(second)]:
            if node is first or late.intersection(node.all_input_nodes):
                late.add(node)
                second.next.prepend(node) if node is first else last.append(node)  # noqa: F821
                last = node  # noqa: F841
        graph.recompile()
        return graph

    assert assert_measured(Towers, whole, backend=backwards) == NAMES[::-1]


class Written(Attention):
    def forward(self, x, mask=None):
        q, k, v = self.split(x)
        return self.out(((q @ k.mT).softmax(-1) @ v).transpose(1, 2).flatten(2))


def mixed():
    model = Tiny()
    model.blocks[0].attn = Written()
    return model


@pytest.mark.parametrize("how", [whole, function, by_block])
def test_hand_written_attention_is_measured_on_the_side(how, replays):
    assert sorted(assert_measured(mixed, how)) == NAMES
    assert replays.call_count == 4 + (how is by_block)


def test_under_cuda_graphs_no_operator_is_intercepted(replays):
    with mock.patch.object(compiled, "DispatchMode") as mode:
        assert assert_measured(Tiny, whole, backend="inductor", mode="reduce-overhead") == NAMES
    assert (mode.call_count, replays.call_count) == (0, 4)


def test_a_replay_leaves_no_trace():
    class Stateful(Tiny):
        def __init__(self):
            super().__init__(0.1)
            self.norm, self.extra_losses, self.seen = nn.BatchNorm1d(8), [], torch.zeros(())

        def run(self, block, x):
            self.extra_losses.append(x.square().mean() * self.seen.add_(1).clone())
            return block(self.norm(x))

    def how(model, compile):
        def step(tokens):
            model.zero_grad()
            loss = model(tokens) + sum(model.extra_losses)
            model.extra_losses.clear()
            loss.backward()
            logged.append(len(logged))
            return loss.detach().requires_grad_()

        logged.clear()
        return compile(step)

    logged = []
    assert all(list(layers) == NAMES for layers, _ in assert_unchanged(Stateful, how))
    assert logged == [0, 1, 2, 3]


def test_code_that_writes_to_an_outside_tensor_is_not_run_again():
    class Counting(Tiny):
        def run(self, block, x):
            return block(x) * total.add_(0.01).clone()

    def how(model, compile):
        total.fill_(1)
        return compile(model)

    total = torch.ones(())
    with pytest.warns(match="cannot be run a second time, as it changes a tensor in place"):
        torch.manual_seed(0)
        model = Counting()
        run, monitor = (
            how(model, partial(torch.compile, backend="aot_eager")),
            stabilizer.AttentionMonitor(model),
        )
        for step in (0, 10):
            with monitor.watch(step):
                run(batches(1)[0])
            monitor.update(step)
    assert total.item() == pytest.approx(1.04)
    assert list(monitor.latest.layers) == ["", "/2"]  # the nearest module that is known
    assert all(stats.entropy is not None for stats in monitor.latest.layers.values())


def test_a_compiled_optimizer_step_and_another_model_are_left_alone(replays):
    def how(model, compile):
        teacher, optimizer = compile(copy.deepcopy(model)), torch.optim.Adam(model.parameters())
        step = compile(lambda: optimizer.step())

        def run(tokens):
            (model(tokens) * teacher(tokens).detach()).backward()
            step()
            return torch.zeros((), requires_grad=True)

        return run

    assert all(list(layers) == NAMES for layers, _ in assert_unchanged(Tiny, how))
    assert not replays.called


def test_an_exception_in_compiled_code_passes_through():
    model = Tiny()
    run, monitor = torch.compile(model, backend="eager"), stabilizer.AttentionMonitor(model)
    with pytest.raises(IndexError), monitor.watch(0):
        run(torch.full((2, 5), 99))


@pytest.mark.parametrize("how", [whole, "by block"])
def test_a_padded_llama_with_its_cache(how, replays):
    class Llama(nn.Module):
        def __init__(self):
            super().__init__()
            sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
            config = transformers.LlamaConfig(
                vocab_size=11, num_attention_heads=4, num_key_value_heads=2, **sizes
            )
            self.llama = transformers.LlamaForCausalLM(config)

        def forward(self, tokens):
            return self.llama(tokens, attention_mask=padding, labels=tokens).loss

    def blocks(model, compile):
        for layer in model.llama.model.layers:
            layer.compile(**compile.keywords)
        return model

    padding = torch.arange(9) < torch.tensor([[9], [4], [6], [9]])
    assert len(assert_measured(Llama, whole if how is whole else blocks)) == 2
    assert replays.call_count == (1 if how is whole else 2)


def test_a_compiled_lightning_module(replays):
    class Unlogged(harness.Module):  # Dynamo fails on self.log
        def training_step(self, batch, batch_idx):
            return self.net(batch)

    def build():
        torch.compiler.reset()
        return torch.compile(Unlogged(Tiny()), backend="aot_eager")

    callback = stabilizer.EntropyCallback(2)
    harness.assert_identical(harness.fit(callback, build=build, count=5), harness.fit(build=build, count=5))
    harness.fit(expected := stabilizer.EntropyCallback(2), build=lambda: harness.Module(Tiny()), count=5)
    assert list(callback.latest.layers) == [f"net.{name}" for name in NAMES]
    for name, stats in callback.latest.layers.items():
        torch.testing.assert_close(vars(stats), vars(expected.latest.layers[name]), atol=1e-3, rtol=0)
    assert replays.call_count == 1


def test_the_trainers_torch_compile(replays, tmp_path):
    def run(options):
        torch.compiler.reset()
        return Run(tmp_path, options).trainer(torch_compile=True, torch_compile_backend="aot_eager")

    with mock.patch.dict("os.environ"):  # TrainingArguments leaves the back end there
        before = graphs()
        plain, compiled_graphs = run(None), graphs() - before
        watched = run({})
    harness.assert_identical(watched.net, plain.net)
    assert graphs() - before == 2 * compiled_graphs > 0
    assert watched.kinds == ["warning", "collapse"] and replays.call_count == 1
    assert list(watched.watcher.latest.layers) == [f"net.{name}" for name in NAMES]


class Encoder(Tiny):
    """torch's own layers, which start as copies of each other."""

    def __init__(self):
        super().__init__(layers=0)
        layer = nn.TransformerEncoderLayer(16, 2, 16, dropout=0.0, batch_first=True)
        self.blocks = nn.ModuleList([nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)])


class Selective(Tiny):
    def run(self, block, x):
        saving = partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
        return checkpoint(block, x, use_reentrant=False, context_fn=saving)


class Checkpointed(Tiny):
    def run(self, block, x):
        return checkpoint(block, x, use_reentrant=False)


class Disabled(Tiny):
    def __init__(self):
        super().__init__()
        self.blocks[1].attn.forward = torch.compiler.disable(self.blocks[1].attn.forward)


class Mixed(Tiny):
    def forward(self, tokens):
        with torch.autocast("cpu", torch.bfloat16):
            return super().forward(tokens)


@pytest.mark.parametrize(
    ("build", "how"),
    [
        (Encoder, whole),
        (Encoder, by_block),
        (Selective, whole),
        (Checkpointed, whole),
        (Disabled, whole),
        (Mixed, by_block),
    ],
)
def test_other_ways_to_build_a_model(build, how, replays):
    assert len(assert_measured(build, how)) == 2
    assert replays.call_count <= 2


class Flash(Tiny):
    """flash-attn's operator, with a backward that the compiler can trace."""

    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx, q, k, v):
            options = (0.0, 0.3, True, 2, -1, 5.0, None, False)
            return torch.ops.flash_attn._flash_attn_forward(q, k, v, *options)

        @staticmethod
        def backward(ctx, gradient):
            return gradient, gradient, gradient

    class Layer(Attention):
        def forward(self, x, mask):
            return self.out(Flash.Kernel.apply(*self.split(x).transpose(2, 3)).flatten(2))

    def __init__(self):
        super().__init__()
        for block in self.blocks:
            block.attn = self.Layer()


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_flash_attn_is_measured_in_the_compiled_run(backend, replays):
    assert assert_measured(Flash, whole, backend=backend, fullgraph=True) == NAMES
    assert replays.call_count == 1
