"""σReparam belongs to the run: it reaches copies of the optimizer, and weights that start to train later."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint import state_dict as checkpointing

from stabilizer import reparam, sigma_reparam
from tests.reparam.tiny import GPT, assert_same_state, svd_norm, train

CLONES = {"deepcopy": copy.deepcopy, "pickle": lambda run: pickle.loads(pickle.dumps(run))}


def head_only(*, call=True, holds_frozen=False, **patterns):
    torch.manual_seed(0)
    model = GPT(16, 1)
    model.blocks.requires_grad_(False)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad or holds_frozen], 0.02)
    if call:
        sigma_reparam(model, optimizer=optimizer, gamma=1.0, **patterns)
    return model, optimizer


def unfreeze(model, optimizer, **settings):
    optimizer.add_param_group(settings | {"params": list(model.blocks.requires_grad_().parameters())})


def with_a_second_call(*, holds_frozen=False, **patterns):
    model, optimizer = head_only(holds_frozen=holds_frozen, **patterns)
    train(model, optimizer, range(2))
    model.requires_grad_() if holds_frozen else unfreeze(model, optimizer)
    return train(sigma_reparam(model, optimizer=optimizer, **patterns), optimizer, range(2, 6))


def names_under_reparam(model, optimizer):
    names = {weight: name.removesuffix(".weight") for name, weight in model.named_parameters()}
    states = [(group, state) for group in optimizer.param_groups for state in group.get("sigma_reparam", ())]
    return sorted(names[group["params"][place]] for group, state in states for place in state["params"])


@pytest.mark.parametrize("how", CLONES)
def test_a_copy_and_its_copy_train_on_as_the_original_does(how):
    model, optimizer = head_only()
    train(model, optimizer, range(2))
    twin, other = CLONES[how](CLONES[how]((model, optimizer)))
    expected = with_a_second_call()
    for run in ((twin, other), (model, optimizer)):
        unfreeze(*run)
        assert_same_state(train(*run, range(2, 6)), expected)


def test_a_model_that_holds_its_optimizer_can_be_copied():
    model, model.optimizer = head_only()
    twin = copy.deepcopy(model)
    assert_same_state(train(twin, twin.optimizer, range(3)), train(model, model.optimizer, range(3)))


@pytest.mark.parametrize("how", ["added", "added with the first group's settings", "unfrozen in place"])
def test_weights_that_start_to_train_later_are_covered(how):
    model, optimizer = head_only(holds_frozen=how == "unfrozen in place", exclude="*.up")
    train(model, optimizer, range(2))
    if how == "unfrozen in place":
        model.requires_grad_()
    else:
        unfreeze(model, optimizer, **({} if how == "added" else optimizer.param_groups[0]))
    expected = with_a_second_call(holds_frozen=how == "unfrozen in place", exclude="*.up")
    assert_same_state(train(model, optimizer, range(2, 6)), expected)
    assert names_under_reparam(model, optimizer) == ["blocks.0.down", "blocks.0.out", "blocks.0.qkv", "head"]


@pytest.mark.parametrize("include", [None, "head"])
def test_a_layer_that_is_built_later_keeps_its_scale_and_follows_include(include):
    model, optimizer = head_only(include=include)
    model.norm = nn.Linear(16, 16)
    model.norm.weight.data.mul_(5)
    before = svd_norm(model.norm.weight)
    optimizer.add_param_group({"params": model.norm.parameters(), "lr": 1e-5})
    assert svd_norm(train(model, optimizer, [0]).norm.weight) == pytest.approx(before, rel=1e-4)
    assert names_under_reparam(model, optimizer) == ["head", "norm"][: 1 if include else 2]


@pytest.mark.parametrize("saved_after", [2, 4])
def test_a_run_with_an_added_group_resumes_bit_for_bit(saved_after):
    model, optimizer = head_only()
    train(model, optimizer, range(2))
    unfreeze(model, optimizer)
    train(model, optimizer, range(2, saved_after))
    resumed, other = head_only()
    unfreeze(resumed, other)
    resumed.load_state_dict(model.state_dict())
    other.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert_same_state(train(resumed, other, range(saved_after, 6)), with_a_second_call())


@pytest.mark.parametrize("resumed", [False, True])
def test_a_remedy_covers_an_added_group_too(resumed):
    model, optimizer = head_only(call=False)
    selection = reparam.select_for_optimizers(model, [optimizer])
    reparam.enable_in_optimizers([optimizer], selection, 1.0, may_resume=False)
    train(model, optimizer, range(2))
    if resumed:
        weights, state = model.state_dict(), optimizer.state_dict()
        model, optimizer = head_only(call=False)
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)
        reparam.resume_in_optimizer(optimizer, [], model=model)
    unfreeze(model, optimizer)
    assert_same_state(train(model, optimizer, range(2, 6)), with_a_second_call())


@pytest.mark.parametrize("call_first", [False, True])
def test_a_full_state_dict_resumes_bit_for_bit(call_first):
    def build():
        model = GPT(16, 1)
        model.head = nn.Sequential(nn.Linear(16, 136), nn.Linear(136, 256))  # The second has a subspace.
        return model, torch.optim.AdamW(model.parameters(), 0.02)

    options = checkpointing.StateDictOptions(full_state_dict=True)
    (model, optimizer), (resumed, other) = build(), build()
    train(sigma_reparam(model, optimizer=optimizer, gamma=1.0), optimizer, range(2))
    state = copy.deepcopy(checkpointing.get_optimizer_state_dict(model, optimizer, options=options))
    if call_first:
        sigma_reparam(resumed, optimizer=other, gamma=1.0)
    resumed.load_state_dict(model.state_dict())
    checkpointing.set_optimizer_state_dict(resumed, other, state, options=options)
    if not call_first:
        sigma_reparam(resumed, optimizer=other, gamma=1.0)
    assert_same_state(train(resumed, other, range(2, 4)), train(model, optimizer, range(2, 4)))
