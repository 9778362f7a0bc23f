"""σReparam inside the optimizer takes weights that someone else wrote as they are."""

import copy

import pytest
import torch
from torch import nn

from stabilizer import sigma_reparam
from tests.reparam.tiny import GPT, assert_same_state, svd_norm, train

EDITS = {
    "replaced": lambda weight: weight.data.normal_(),
    "rebound": lambda weight: setattr(weight, "data", torch.randn_like(weight)),
    "scaled slightly": lambda weight: weight.data.mul_(1.008),
    "rank one added": lambda weight: weight.data.add_(torch.randn_like(weight[:, :1]) * weight.data[0] * 3),
    "rows shuffled": lambda weight: weight.data.copy_(weight.data.flip(0)),
    "dead rows revived": lambda weight: weight.data[100:].normal_(),
}


def frozen_run(device="cpu", dtype=torch.float32):
    """At a rate of zero, steps must leave the weight alone."""
    layer = nn.Linear(136, 160, bias=False, device=device, dtype=dtype)
    layer.weight.data[100:] = 0
    optimizer = torch.optim.AdamW(layer.parameters(), 0.0)
    sigma_reparam(layer, optimizer=optimizer, gamma=1.0)
    return layer.weight, optimizer


def step(weight, optimizer, count=1):
    for _ in range(count):
        weight.grad = torch.ones_like(weight)
        optimizer.step()


def gamma_of(optimizer):
    return optimizer.param_groups[0]["sigma_reparam"][0]["gamma"].item()


@pytest.mark.parametrize("earlier_steps", [0, 2])
@pytest.mark.parametrize("edit", EDITS)
def test_a_write_through_data_is_kept_and_gamma_moves_to_it(edit, earlier_steps, either_path):
    weight, optimizer = frozen_run()
    step(weight, optimizer, earlier_steps)
    EDITS[edit](weight)
    expected = weight.detach().clone()
    step(weight, optimizer, 12)
    torch.testing.assert_close(weight.detach(), expected, rtol=0.003, atol=0)
    assert gamma_of(optimizer) == pytest.approx(svd_norm(expected), rel=0.003)


def test_a_write_to_bfloat16_weights(either_path):
    weight, optimizer = frozen_run(dtype=torch.bfloat16)
    step(weight, optimizer)
    weight.data.mul_(3)
    step(weight, optimizer, 2)
    assert svd_norm(weight) == pytest.approx(3, rel=0.01)


def test_good_weights_that_replace_nans_are_kept(either_path):
    layer = nn.Linear(8, 8, bias=False)
    optimizer = torch.optim.SGD(layer.parameters(), 0.0)
    sigma_reparam(layer, optimizer=optimizer, gamma=1.0)
    layer.weight.grad = torch.full_like(layer.weight, torch.nan)
    optimizer.step()
    layer.weight.data.copy_(good := torch.randn(8, 8))
    step(layer.weight, optimizer, 10)
    torch.testing.assert_close(layer.weight.detach(), good)


def test_a_write_after_every_step_is_kept_and_leaves_the_norm_bounded(either_path):
    weight, optimizer = frozen_run()
    for _ in range(12):
        weight.data.mul_(0.995)
        step(weight, optimizer)
    assert svd_norm(weight) == pytest.approx(0.995**12, rel=1e-4)
    optimizer.param_groups[0]["lr"] = 0.002  # A plain step along this gradient adds 0.3 to σ.
    for _ in range(10):
        weight.data[0] = 0
        step(weight, optimizer)
    assert svd_norm(weight) < 1.1


def test_weights_that_are_swapped_out_and_back_train_on_unchanged(either_path):
    def run(swap):
        torch.manual_seed(0)
        model = GPT(16, 1)
        optimizer = torch.optim.AdamW(model.parameters(), 0.02)
        sigma_reparam(model, optimizer=optimizer, gamma=1.0)
        for number in range(3):
            train(model, optimizer, [number])
            for weight in model.parameters() if swap else ():
                own = weight.detach().clone()
                weight.data.zero_().copy_(own)
        return model

    assert_same_state(run(True), run(False))


def test_on_a_cpu_a_write_through_data_trains_as_load_state_dict_does():
    start, source, results = GPT(16, 1), GPT(16, 1), []
    for through_data in (True, False):
        model = copy.deepcopy(start)
        optimizer = torch.optim.AdamW(model.parameters(), 0.02)
        sigma_reparam(model, optimizer=optimizer, gamma=1.0)
        optimizer.load_state_dict(optimizer.state_dict())  # as Accelerate does
        if through_data:
            for ours, theirs in zip(model.parameters(), source.parameters(), strict=True):
                ours.data.copy_(theirs)
        else:
            model.load_state_dict(source.state_dict())
        results.append(train(model, optimizer, range(3)))
    assert_same_state(*results)


@pytest.mark.cuda
def test_a_write_through_data_makes_no_step_wait_for_the_gpu():
    weight, optimizer = frozen_run("cuda")
    step(weight, optimizer)
    weight.data.normal_()
    expected = weight.detach().clone()
    torch.cuda.set_sync_debug_mode("error")
    try:
        step(weight, optimizer, 12)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(weight.detach().cpu(), expected.cpu(), rtol=0.003, atol=0)
