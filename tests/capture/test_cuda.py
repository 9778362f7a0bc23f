"""The real GPU kernels, where the other files have stand-ins, against the float64 definitions."""

import copy
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.attention.varlen import varlen_attn

import stabilizer
from tests.models import Tiny, assert_matches, batches, causal, reference

pytestmark = [pytest.mark.cuda, pytest.mark.real_gpu, pytest.mark.filterwarnings("error:stabilizer")]


class Calls(nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.attend = attend

    def forward(self, q, k, v):
        return self.attend(q, k, v)


def inputs(*shape):
    return torch.randn(3, *shape, device="cuda", dtype=torch.bfloat16)


def measured(attend, q, k, v):
    model = Calls(attend)
    plain = model(q, k, v)
    with stabilizer.measure(model) as layers:
        assert torch.equal(model(q, k, v), plain)
    [stats] = layers.values()
    return type(stats)(**{name: value.cpu() for name, value in vars(stats).items()})


@pytest.mark.parametrize("backend", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"])
def test_each_back_end_of_sdpa(backend):
    q, k, v = inputs(2, 4, 300, 64)
    with sdpa_kernel(getattr(SDPBackend, backend)):
        stats = measured(lambda *x: F.scaled_dot_product_attention(*x, is_causal=True), q, k, v)
    assert_matches(stats, reference(q.cpu(), k.cpu(), causal(300)))


def test_varlen_attn():
    q, k, v = inputs(400, 4, 64)
    edges = [0, 37, 260, 400]
    starts = torch.tensor(edges, device="cuda", dtype=torch.int32)
    stats = measured(lambda *x: varlen_attn(*x, starts, starts, 223, 223, window_size=(-1, 0)), q, k, v)
    visible = torch.block_diag(*(causal(end - start) for start, end in pairwise(edges)))
    expected = reference(q.cpu().transpose(0, 1)[None], k.cpu().transpose(0, 1)[None], visible)
    assert_matches(stats, expected, ["entropy", "normalized_entropy", "max_logit"])


def test_compiled_flex_attention():
    q, k, v = inputs(2, 4, 384, 64)
    mask = create_block_mask(lambda b, h, i, j: (j <= i) & (i - j < 100), None, None, 384, 384)
    attend = torch.compile(flex_attention, dynamic=False)
    stats = measured(lambda *x: attend(*x, block_mask=mask), q, k, v)
    assert_matches(stats, reference(q.cpu(), k.cpu(), causal(384).triu(-99)))


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_compiled_model_trains_as_unwatched_and_is_measured_as_uncompiled(mode):
    start, data = Tiny(width=64).cuda(), [batch.cuda() for batch in batches(7, length=33)]

    def train(*, compiled, watched):
        torch.compiler.reset()
        model = copy.deepcopy(start)
        forward = torch.compile(model, mode=mode) if compiled else model
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        monitor, entropies = stabilizer.AttentionMonitor(model, every_n_steps=3), []
        for step, batch in enumerate(data):
            with monitor.watch(step) if watched else torch.enable_grad():
                loss = forward(batch)
                loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if watched:
                monitor.update(step, loss=loss)
                entropies.append(monitor.latest.layer_means("entropy") | {"loss": monitor.latest.loss})
        return model.state_dict(), entropies

    weights, entropies = train(compiled=True, watched=True)
    # The embedding's gradient is summed by atomic adds, in no fixed order.
    torch.testing.assert_close(weights, train(compiled=True, watched=False)[0], atol=1e-6, rtol=0)
    torch.testing.assert_close(entropies, train(compiled=False, watched=True)[1], atol=1e-4, rtol=0)
