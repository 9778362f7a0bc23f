"""Gradients under activation checkpointing are those without it, or there is an error."""

import gc
import weakref
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed._composable import checkpoint as composable_checkpoint
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import stabilizer
from stabilizer.temperature import attention_temperature
from tests.capture.zoo import ZOO
from tests.models import Attention, Tiny, batches, nothing_attached

pytestmark = pytest.mark.filterwarnings("ignore:None of the inputs", "ignore:`gradient_checkpointing_enable`")
(BATCH,) = batches(1)
reentrant, non_reentrant = (partial(checkpoint, use_reentrant=kind) for kind in (True, False))
KEPT = [torch.ops.aten.addmm.default, torch.ops.aten.mul.Tensor, torch.ops.aten.bmm.default]


class HomeMade(torch.autograd.Function):
    """Checkpointing as DeepSpeed and FairScale write it."""

    @staticmethod
    def forward(context, function, x):
        context.function = function
        context.save_for_backward(x)
        return function(x)

    @staticmethod
    def backward(context, grad):
        x = context.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            context.function(x).backward(grad)
        return None, x.grad


def offloaded(function, x):
    with torch.autograd.graph.save_on_cpu():
        return function(x)


KINDS = {
    "reentrant": reentrant,
    "non-reentrant": non_reentrant,
    "unchecked": partial(non_reentrant, determinism_check="none"),
    "selective": partial(non_reentrant, context_fn=partial(create_selective_checkpoint_contexts, KEPT)),
    "home-made": HomeMade.apply,
    "nested": lambda f, x: non_reentrant(lambda y: non_reentrant(f, y * y), x),
    "nested-reentrant": lambda f, x: reentrant(lambda y: reentrant(f, y * y), x),
    "nested-mixed": lambda f, x: non_reentrant(lambda y: reentrant(f, y * y), x),
    "around-offloading": lambda f, x: non_reentrant(lambda y: offloaded(f, y * y) * torch.ones(1), x),
}
kinds = pytest.mark.parametrize("kind", KINDS)


def tiny(kind, *, checkpointed=True):
    torch.manual_seed(0)
    model = Tiny()
    squared = kind.startswith(("nested", "around"))
    model.run = KINDS[kind] if checkpointed else lambda block, x: block(x * x if squared else x)
    return model


def gradients(model, run, tau=0.3, inner=None):
    model.zero_grad()
    torch.manual_seed(1)
    with attention_temperature(model, tau), inner or nullcontext():
        run().backward()
    return [p.grad for p in model.parameters()]


@kinds
@pytest.mark.parametrize("measured", [False, True])
def test_gradients_equal_those_without_checkpointing(kind, measured):
    model, plain = tiny(kind), tiny(kind, checkpointed=False)
    tau = {"blocks.0.attn": [0.3, 2.0], "blocks.1.attn": 0.5}
    found = gradients(model, lambda: model(BATCH), tau, stabilizer.measure(model) if measured else None)
    torch.testing.assert_close(found, gradients(plain, lambda: plain(BATCH), tau))


@pytest.mark.parametrize("kind", ["reentrant", "non-reentrant", "selective"])
@pytest.mark.parametrize("name", ["matmul/right", "in-place/packed", "baddbmm/cross", "mha/causal"])
def test_every_kind_of_attention_recomputes_at_its_temperature(name, kind):
    case, x = ZOO[name](), torch.ones((), requires_grad=True)
    if (name, kind) == ("in-place/packed", "selective"):
        pytest.skip("PyTorch refuses to edit a cached tensor in place")
    found = gradients(case.model, lambda: KINDS[kind](lambda x: (case.run() * x).square().sum(), x))
    torch.testing.assert_close(found, gradients(case.model, lambda: case.run().square().sum()))


@pytest.mark.parametrize("use_reentrant", [True, False])
@pytest.mark.parametrize("name", ["llama/sdpa", "llama/eager"])
def test_hugging_face_checkpointing(name, use_reentrant):
    case = ZOO[name]()
    model, direction = case.model.train(), torch.randn(16)
    expected = gradients(model, lambda: (case.run() @ direction).sum())
    model.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    torch.testing.assert_close(gradients(model, lambda: (case.run() @ direction).sum()), expected)
    with attention_temperature(model, 0.3):
        loss = case.run().sum()
    with pytest.raises(RuntimeError, match="block has ended"):
        loss.backward()


def test_composable_checkpointing():
    model, plain = Tiny(), Tiny()
    plain.load_state_dict(model.state_dict())
    for block in model.blocks:
        composable_checkpoint(block)
    torch.testing.assert_close(gradients(model, lambda: model(BATCH)), gradients(plain, lambda: plain(BATCH)))
    with attention_temperature(model, 0.3):
        loss = model(BATCH)
    with pytest.raises(RuntimeError, match="block has ended"):
        loss.backward()


@kinds
@pytest.mark.parametrize("later", [None, 2.0])
def test_backward_after_the_block_is_an_error(kind, later):
    model = tiny(kind)
    with attention_temperature(model, 0.3):
        loss = model(BATCH)
    block = attention_temperature(model, later) if later else nullcontext()
    with pytest.raises(RuntimeError, match=r"recompute 'blocks.1.attn' after .* same block"), block:
        loss.backward()
    assert all(p.grad is None for p in model.blocks[0].parameters())
    assert nothing_attached()


@kinds
def test_backward_in_a_block_that_the_forward_was_not_in_is_an_error(kind):
    model = tiny(kind)
    loss = model(BATCH)
    with pytest.raises(RuntimeError, match="forward pass did not have"), attention_temperature(model, 0.3):
        loss.backward()
    assert nothing_attached()


def test_backward_after_the_block_is_right_without_checkpointing():
    model = Tiny()
    expected = gradients(model, lambda: model(BATCH))
    model.zero_grad()
    with attention_temperature(model, 0.3):
        loss = model(BATCH)
    loss.backward()
    torch.testing.assert_close([p.grad for p in model.parameters()], expected, atol=0, rtol=0)


def test_frozen_attention_before_a_trained_layer_is_guarded_too():
    model = nn.Sequential(Attention().requires_grad_(False), nn.Linear(16, 1))
    with attention_temperature(model, 0.3):
        loss = non_reentrant(model, torch.randn(2, 5, 16)).sum()
    with pytest.raises(RuntimeError, match="block has ended"):
        loss.backward()


class CheckpointsItsMethod(Attention):
    def __init__(self, wrap):
        super().__init__()
        self.wrap, self.softmax = wrap, nn.Softmax(-1)

    def attend(self, x):
        q, k, v = self.split(x)
        return self.softmax(q @ k.mT) @ v

    def forward(self, x):
        return self.wrap(self.attend, x)


@kinds
def test_a_checkpointed_method_is_an_error_in_backward_only(kind):
    model, x = CheckpointsItsMethod(KINDS[kind]), torch.randn(2, 5, 16, requires_grad=True)
    with attention_temperature(model, 0.3):
        with torch.no_grad():
            evaluated = model(x)
        output = model(x)
        with pytest.raises(RuntimeError, match="checkpointed method"):
            output.sum().backward()
    torch.testing.assert_close(evaluated, output)
    assert x.grad is None


@pytest.mark.parametrize("wrap", [reentrant, non_reentrant])
def test_a_checkpointed_method_that_calls_the_attention_module_is_fine(wrap):
    model, plain = tiny("reentrant"), tiny("reentrant", checkpointed=False)
    model.run = lambda block, x: wrap(block.forward, x)
    torch.testing.assert_close(gradients(model, lambda: model(BATCH)), gradients(plain, lambda: plain(BATCH)))


@pytest.mark.parametrize("wrap", [reentrant, non_reentrant])
def test_a_long_block_keeps_no_step_alive(wrap):
    model = Attention()
    gc.disable()
    try:
        with attention_temperature(model, 0.3):
            x = torch.randn(2, 5, 16, requires_grad=True)
            alive = weakref.ref(x)
            wrap(model, x).sum()
            del x
            assert alive() is None
    finally:
        gc.enable()
