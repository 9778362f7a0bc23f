"""A clip reaches all that an optimizer holds of the weights, so that its next step does not undo it."""

from functools import partial

import pytest
import torch

import stabilizer
from tests.models import Attention
from tests.qk_clip.clipping import clip_once, max_logits

X = torch.randn(2, 7, 16, generator=torch.Generator().manual_seed(0))
LIMIT = 0.2


class OwnCopy(torch.optim.Optimizer):
    """Each step sets the weights to its own copy of them, as one with master weights at a rate of 0 does."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.0})

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            weight.copy_(self.state[weight].setdefault("z", weight.double()))


class Wrapper(OwnCopy):
    """Has its copies outside the optimizer that it wraps, as Lookahead does."""

    def __init__(self, params):
        self.optimizer = torch.optim.SGD(params, 0.0)
        super().__init__(self.optimizer.param_groups)


def assert_clip_lasts(model, optimizer, *, given, tolerance=1e-4):
    def step():
        model(X).sum().backward()
        optimizer.step()

    step()
    assert max_logits(model, partial(model, X))[""].min() > 2 * LIMIT
    clip_once(model, step, LIMIT, optimizer=optimizer if given else None)
    step(), step()
    assert max_logits(model, partial(model, X))[""].tolist() == pytest.approx([LIMIT] * 2, rel=tolerance)


@pytest.mark.parametrize(("kind", "given"), [(OwnCopy, True), (Wrapper, True), (Wrapper, False)])
def test_an_optimizers_own_copy_is_clipped_too(kind, given):
    torch.manual_seed(0)
    model = Attention()
    assert_clip_lasts(model, kind(model.parameters()), given=given)


def test_its_copy_of_gamma_follows_under_the_wrapper_of_sigma_reparam():
    torch.manual_seed(0)
    model = stabilizer.sigma_reparam(Attention())
    assert_clip_lasts(model, OwnCopy(model.parameters()), given=True, tolerance=0.005)


def test_sigma_reparam_follows_in_an_optimizer_that_the_monitor_was_not_given():
    states = []
    for given in (True, False):
        torch.manual_seed(0)
        model = Attention()
        optimizer = torch.optim.AdamW(model.parameters(), 1e-7)
        stabilizer.sigma_reparam(model, optimizer=optimizer)
        assert_clip_lasts(model, optimizer, given=given, tolerance=0.005)
        states.append(optimizer.state_dict()["param_groups"][0]["sigma_reparam"])
    torch.testing.assert_close(*states, atol=0, rtol=0)


@pytest.mark.parametrize("given", [True, False])
def test_master_weights_beside_weights_that_train_directly_are_refused(given):
    model = Attention().bfloat16()
    masters = [weight.detach().float().requires_grad_() for weight in model.qkv.parameters()]
    optimizer, before = torch.optim.AdamW([*masters, *model.out.parameters()]), model.qkv.weight.clone()
    with pytest.raises(ValueError, match="master copy of its weights"):
        clip_once(model, partial(model, X.bfloat16()), LIMIT, optimizer=optimizer if given else None)
    assert torch.equal(model.qkv.weight, before)
