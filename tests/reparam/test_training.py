"""However the forward passes are arranged, training is the same."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from stabilizer import measure, merge_reparam, sigma_reparam
from stabilizer.reparam import decay_groups, devices
from tests.reparam.tiny import GPT, assert_same_state, gradients, loss_of, norm_errors, svd_norm, text, train

aten = torch.ops.aten
KEEP_PRODUCTS = partial(
    create_selective_checkpoint_contexts, [aten.mm.default, aten.addmm.default, aten.mv.default]
)


class Recomputed(nn.Module):
    def __init__(self, inner, **options):
        super().__init__()
        self.inner, self.options = inner, options

    def forward(self, x):
        return checkpoint(self.inner, x, **self.options)


def pair():
    """Two equal models; the last block is torch's own, whose projections are read and never called."""
    model = GPT()
    model.blocks[1] = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)
    return sigma_reparam(model, gamma=1.0), copy.deepcopy(model)


def adam(model, lr=0.02):
    return torch.optim.AdamW(model.parameters(), lr)


@pytest.mark.parametrize(
    "options",
    [
        {"use_reentrant": False},
        {"use_reentrant": True},
        {"use_reentrant": False, "context_fn": KEEP_PRODUCTS},
    ],
    ids=["plain", "reentrant", "selective"],
)
def test_activation_checkpointing_gives_identical_gradients(options, either_path):
    plain, recomputed = pair()
    recomputed.blocks = Recomputed(recomputed.blocks, **options)
    for model in (plain, recomputed):
        train(model, adam(model), range(4))
    torch.testing.assert_close(
        list(gradients(plain).values()), list(gradients(recomputed).values()), rtol=0, atol=0
    )


def test_accumulation_and_two_forwards_match_one_batch(either_path):
    whole, accumulated = pair()
    joined = copy.deepcopy(whole)
    for model in (whole, accumulated, joined):
        train(model, adam(model), range(2)).zero_grad()
    ids = text(9)
    loss_of(whole, ids).backward()
    for half in ids.chunk(2):
        (loss_of(accumulated, half) / 2).backward()
    sum(loss_of(joined, half) / 2 for half in ids.chunk(2)).backward()
    torch.testing.assert_close(gradients(accumulated), gradients(whole))
    torch.testing.assert_close(gradients(joined), gradients(whole))


def test_extra_forwards_and_measuring_do_not_change_training(either_path):
    quiet, busy = pair()
    train(quiet, adam(quiet), range(4))
    optimizer = adam(busy)
    for step in range(4):
        with torch.no_grad():
            loss_of(busy, text(50))
        with torch.inference_mode():
            loss_of(busy.eval(), text(51))
        with measure(busy.train()) as layers:
            train(busy, optimizer, [step])
        assert len(layers) == 2
    assert_same_state(busy, quiet)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(dtype, either_path):
    exact, mixed = pair()
    loss_of(exact, text(0)).backward()
    with torch.autocast("cpu", dtype):
        assert mixed(text(0)[:, 1:]).dtype == dtype
        loss = loss_of(mixed, text(0))
    loss.backward()
    wanted, found = (torch.cat([g.flatten() for g in gradients(m).values()]) for m in (exact, mixed))
    assert (found - wanted).norm() < 0.03 * wanted.norm()
    with torch.autocast("cpu", dtype):
        adam(mixed).step()
    assert max(norm_errors(mixed)) < 0.01


@pytest.mark.parametrize("cast_first", [True, False])
def test_gamma_learns_beside_bfloat16_weights(cast_first):
    model = (
        sigma_reparam(GPT().bfloat16(), gamma=1.0)
        if cast_first
        else sigma_reparam(GPT(), gamma=1.0).bfloat16()
    )
    train(model, adam(model, lr=0.001), range(3))
    assert model.head.weight_raw.dtype == model.head.weight.dtype == torch.bfloat16
    assert model.head.weight_gamma.item() != 1.0
    assert max(norm_errors(model)) < 0.01
    assert {p.dtype for p in merge_reparam(model).parameters()} == {torch.bfloat16}


def test_compiles_to_one_graph_and_trains_the_same(either_path):
    torch.compiler.reset()
    eager = sigma_reparam(nn.Sequential(nn.Linear(6, 8), Recomputed(nn.Linear(8, 4), use_reentrant=False)))
    twin, x = copy.deepcopy(eager), torch.randn(5, 6)
    compiled = torch.compile(twin, fullgraph=True, backend="aot_eager")
    for model in (eager, compiled):
        optimizer = torch.optim.SGD(model.parameters(), 0.3)
        with torch._dynamo.config.patch(error_on_recompile=True):
            for _ in range(4):
                optimizer.zero_grad()
                model(x).sin().sum().backward()
                optimizer.step()
    assert_same_state(twin, eager, rtol=1e-4, atol=1e-5)
    twin[0].weight_raw.data.normal_()  # As weight averaging would.
    torch.testing.assert_close(compiled.eval()(x), merge_reparam(copy.deepcopy(twin))(x))


def test_an_accelerator_is_not_waited_for_after_the_first_step(monkeypatch):
    class Reads(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.count += func is aten._local_scalar_dense.default
            return func(*args, **kwargs or {})

    monkeypatch.setattr(devices, "_HOST_DEVICES", ())
    monkeypatch.setattr(devices, "without_dispatch_modes", torch.no_grad)
    model = sigma_reparam(nn.Sequential(nn.Linear(160, 160), nn.Linear(160, 4)))
    monkeypatch.setattr(torch.Tensor, "tolist", lambda vector: [one.item() for one in vector])  # a read too
    optimizer, counts = torch.optim.SGD(model.parameters(), 0.1), []
    for _ in range(3):
        with Reads() as reads:
            model(torch.randn(2, 160)).sum().backward()
            optimizer.step()
        counts.append(reads.count)
    assert counts[0] > 0 and counts[1:] == [0, 0]


@pytest.mark.parametrize("gamma", [None, 1.0])
@pytest.mark.parametrize("size", [8, 136])
def test_a_layer_of_zeros_learns_as_a_plain_one_until_it_is_held_at_gamma(gamma, size, either_path):
    plain, x = nn.Linear(size, size, bias=False), torch.randn(32, size)
    nn.init.zeros_(plain.weight)
    layer, target = sigma_reparam(copy.deepcopy(plain), gamma=gamma), 2 * x.flip(1)
    assert not layer(x).any()
    for model in (plain, layer):
        (model(x) - target).square().mean().backward()
    torch.testing.assert_close(layer.weight_raw.grad, plain.weight.grad)
    optimizer = adam(layer, lr=0.05)
    for _ in range(60):
        optimizer.step()
        optimizer.zero_grad()
        (loss := (layer(x) - target).square().mean()).backward()
    assert loss < 0.1 * target.square().mean()
    assert svd_norm(layer.weight) == pytest.approx(layer.weight_gamma.item(), rel=0.02)


def test_an_optimizer_from_before_wrapping_is_refused_before_it_steps():
    model = GPT()
    optimizer = adam(model)
    before = copy.deepcopy(sigma_reparam(model))
    with pytest.raises(RuntimeError, match="Build the optimizer after sigma_reparam"):
        train(model, optimizer, [0])
    assert_same_state(model, before)
    optimizer.add_param_group({"params": [p for n, p in model.named_parameters() if n.endswith("_gamma")]})
    assert train(model, optimizer, [0]).head.weight_gamma != before.head.weight_gamma


def test_gamma_may_be_frozen_or_in_another_optimizer():
    model = sigma_reparam(GPT(), gamma=1.0)
    matrices, others = decay_groups(model, weight_decay=0.1)
    optimizers = [torch.optim.Muon(matrices["params"], 0.02), torch.optim.AdamW([others], 0.02)]
    loss_of(model, text(0)).backward()
    for optimizer in optimizers:
        optimizer.step()
    assert model.head.weight_gamma != 1 and max(norm_errors(model)) < 0.01
    layer = sigma_reparam(nn.Linear(3, 3), gamma=1.0)
    layer.weight_gamma.requires_grad_(False)
    torch.optim.SGD([layer.weight_raw], 0.1).step()


def test_an_optimizer_from_before_merging_is_refused():
    model = sigma_reparam(GPT())
    optimizer = adam(model)
    merge_reparam(train(model, optimizer, [0]))
    with pytest.raises(RuntimeError, match="built before merge_reparam"):
        train(model, optimizer, [1])
    before = model.head.weight.clone()
    assert not train(model, adam(model), [1]).head.weight.equal(before)


def test_decay_groups_do_not_shrink_the_effective_weight():
    layer = sigma_reparam(nn.Linear(6, 6), gamma=1.0)
    raw, weight = layer.weight_raw.clone(), layer.weight.clone()
    optimizer = torch.optim.AdamW(decay_groups(layer, weight_decay=0.5), lr=0.1)
    for p in layer.parameters():
        p.grad = torch.zeros_like(p)
    optimizer.step()
    torch.testing.assert_close(layer.weight_raw, 0.95 * raw)
    torch.testing.assert_close(layer.weight.clone(), weight)
    with pytest.raises(ValueError, match="weight_decay must be"):
        decay_groups(layer, weight_decay=-1)


@pytest.mark.cuda
def test_cuda_matches_the_cpu():
    host = sigma_reparam(GPT(160, 1), gamma=1.0)
    device = copy.deepcopy(host).cuda()
    for model, where in [(host, "cpu"), (device, "cuda")]:
        loss_of(model, text(0).to(where)).backward()
    torch.testing.assert_close(gradients(device), gradients(host), check_device=False, rtol=1e-3, atol=1e-5)
    adam(device, lr=0.001).step()
    assert max(norm_errors(device)) < 0.01
