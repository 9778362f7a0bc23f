"""The gradient norm is that of the whole step, before clipping and without the loss scale."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import stabilizer
from tests.bad_steps.runs import Run, Weighted, batch_at
from tests.models import Tiny, batches

pytestmark = pytest.mark.filterwarnings("error:stabilizer")


def norm_of(module):
    return sum(weight.grad.double().square().sum() for weight in module.parameters()).sqrt().item()


def expected():
    torch.manual_seed(0)
    net = Weighted()
    net(**batch_at(0))["loss"].backward()
    blocks = {name: norm_of(net.get_submodule(name)) for name in ("embed", "head", "blocks.0", "blocks.1")}
    return pytest.approx(blocks | {"*": norm_of(net)}, rel=1e-5)


@pytest.mark.parametrize("loop", [Run.lightning, Run.trainer])
def test_in_a_trainer(loop, tmp_path):
    found = loop(Run((), {}), 1, tmp_path, parts=2, clip=0.01).monitor.latest.signals["grad_norm"]
    assert {block.removeprefix("net."): norm for block, norm in found.items()} == expected()


@pytest.mark.parametrize("is_given", [False, True])
def test_under_a_scaler_whether_or_not_the_monitor_was_given_it(is_given):
    other = torch.amp.GradScaler("cpu", init_scale=4.0)
    other.scale(torch.ones(()))
    scaler, logged = torch.amp.GradScaler("cpu", init_scale=1000.0), {}
    options = {"scaler": scaler if is_given else None, "writer": lambda values, step: logged.update(values)}
    run = Run((), options).plain(1, scaler=scaler, parts=2, clip=0.01)
    assert run.monitor.latest.signals["grad_norm"] == expected()
    assert logged["stabilizer/grad_norm"] > logged["grad_norm/blocks.0"] > 0


def test_a_weight_on_the_loss_is_no_loss_scale_and_reentrant_checkpoints_are_no_end():
    net = Tiny()
    net.run = lambda block, x: checkpoint(block, x, use_reentrant=True)
    net.embed.requires_grad_(True)
    net.unused, net.sparse = nn.Linear(2, 2), nn.Embedding(3, 2, sparse=True)
    monitor = stabilizer.AttentionMonitor(net)
    with monitor.watch(0):
        ((net(batches(1)[0]) + net.sparse(torch.tensor([1, 1])).sum()) * torch.tensor(4.0)).backward()
    monitor.update(0)
    found = monitor.latest.signals["grad_norm"]
    assert found["embed"] == pytest.approx(norm_of(net.embed)) and "unused" not in found
    assert found["sparse"] == pytest.approx(net.sparse.weight.grad.to_dense().norm().item())


def test_a_step_without_a_backward_pass_has_none():
    monitor = stabilizer.AttentionMonitor(net := Tiny())
    with monitor.watch(0):
        net(batches(1)[0])
    monitor.update(0)
    assert "grad_norm" not in monitor.latest.signals


def test_a_step_that_is_not_sampled_runs_nothing_of_the_signals():
    monitor, original = stabilizer.AttentionMonitor(net := Tiny()), torch.autograd.backward
    for step in range(2):
        with monitor.watch(step):
            is_untouched = (
                torch.autograd.backward is original and not nn.modules.module._has_any_global_hook()
            )
            net(batches(1)[0]).backward()
        monitor.update(step)
        assert is_untouched == (step == 1)
