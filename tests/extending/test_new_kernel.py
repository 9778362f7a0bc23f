"""A new attention kernel takes one file, new_kernel.py, and one line in the list of backends."""

import math

import pytest
import torch
from torch import Tensor, nn

import stabilizer
from stabilizer.capture.backends import BACKENDS
from tests.extending.new_kernel import AcmeKernel

pytestmark = pytest.mark.filterwarnings("error:stabilizer")
TOKENS, BATCH, HEADS, SIZE, DIVISOR = 7, 3, 2, 4, 0.5


def logits_of(seekers, targets, divisor, look_ahead):
    logits = torch.einsum("tbhd,sbhd->bhts", seekers, targets) / divisor
    later = torch.ones(TOKENS, TOKENS, dtype=torch.bool).triu(1)
    return logits if look_ahead else logits.masked_fill(later, -math.inf)


@torch.library.custom_op("acme::attend", mutates_args=())
def attend(
    seekers: Tensor, targets: Tensor, payload: Tensor, divisor: float, look_ahead: bool = False
) -> Tensor:
    weights = logits_of(seekers, targets, divisor, look_ahead).softmax(-1)
    return torch.einsum("bhts,sbhd->tbhd", weights, payload).contiguous()


attend.register_fake(lambda seekers, *_, **__: seekers.new_empty(seekers.shape))


class AcmeAttention(nn.Module):
    def __init__(self, look_ahead):
        super().__init__()
        self.qkv = nn.Linear(HEADS * SIZE, 3 * HEADS * SIZE)
        self.options = {"look_ahead": True} if look_ahead else {}

    def split(self, x):
        return self.qkv(x).unflatten(2, (3, HEADS, SIZE)).unbind(2)

    def forward(self, x):
        return x + attend(*self.split(x), DIVISOR, **self.options).flatten(2)


@pytest.fixture
def model():
    return nn.Sequential(AcmeAttention(look_ahead=False), AcmeAttention(look_ahead=True))


@pytest.fixture
def listed():
    BACKENDS.append(backend := AcmeKernel())  # the one line
    yield
    BACKENDS.remove(backend)


def batch():
    return torch.randn(TOKENS, BATCH, HEADS * SIZE)


def assert_matches_the_definition(layers, model, x):
    assert list(layers) == ["0", "1"]
    for stats, layer in zip(layers.values(), model, strict=True):
        seekers, targets, _ = layer.split(x)
        logits = logits_of(seekers.double(), targets.double(), DIVISOR, bool(layer.options))
        entropy = torch.special.entr(logits.softmax(-1)).sum(-1).mean((0, 2))
        torch.testing.assert_close(stats.entropy, entropy.float())
        torch.testing.assert_close(stats.max_logit, logits.amax((0, 2, 3)).float())
        x = layer(x)


def test_it_is_not_measured_until_it_is_listed(model):
    with pytest.warns(UserWarning, match="custom kernel"), stabilizer.measure(model) as layers:
        model(batch())
    assert layers["0"].entropy is None


def test_it_is_measured(model, listed):
    with stabilizer.measure(model) as layers:
        model(x := batch())
    assert_matches_the_definition(layers, model, x)


@torch.no_grad()
def test_it_is_measured_inside_compiled_code(model, listed):
    torch.compiler.reset()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    monitor = stabilizer.AttentionMonitor(model, every_n_steps=1)
    for step in range(2):
        with torch.profiler.profile() as profile, monitor.watch(step):
            compiled(x := batch())
        monitor.update(step)
        assert_matches_the_definition(monitor.latest.layers, model, x)
    # The first step was replayed to learn the layers' names. The second ran the linear layers only compiled.
    names = [event.name for event in profile.events()]
    assert "aten::addmm" in names and "aten::linear" not in names


def test_it_refuses_a_temperature(model, listed):
    with pytest.raises(ValueError, match="opaque"), stabilizer.attention_temperature(model, 2.0):
        model(batch())


def test_qk_clip_acts_on_it(model, listed):
    x, monitor = batch(), stabilizer.AttentionMonitor(model[0], qk_clip=0.5)
    with monitor.watch(0):
        model[0](x)
    monitor.update(0)
    seekers, targets, _ = model[0].split(x)
    largest = logits_of(seekers, targets, DIVISOR, False).amax((0, 2, 3))
    torch.testing.assert_close(largest, torch.full((HEADS,), 0.5))
