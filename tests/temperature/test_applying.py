import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention.flex_attention import flex_attention
from torch.utils._python_dispatch import TorchDispatchMode

import stabilizer
from stabilizer.temperature import attention_temperature
from tests.models import Attention, Tiny, batches, needs_torchscript, nothing_attached

(BATCH,) = batches(1)
pytestmark = pytest.mark.filterwarnings("error:tau")


class Call(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def loss_at(model, tau):
    with attention_temperature(model, tau):
        return model(BATCH)


@pytest.mark.parametrize(
    ("tau", "entropy"), [(0.2, 0.082), (0.5, 0.864), (1, 1.573), (2, 1.923), (5, 2.052), (20, 2.078)]
)
def test_entropy_of_known_logits(tau, entropy):
    keys = torch.tensor([3.0, 2.1, 1.5, 0.4, -0.2, 1.8, -0.8, 0.9]).view(1, 1, 8, 1)
    model = Call(F.scaled_dot_product_attention)
    with attention_temperature(model, tau), stabilizer.measure(model) as layers:
        model(torch.ones(1, 1, 1, 1), keys, keys)
    assert layers[""].entropy.item() == pytest.approx(entropy, abs=1e-3)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("kind", ["sdpa", "eager", "flex"])
def test_a_bias_is_added_after_the_division(kind):
    q, k, v = torch.randn(3, 1, 2, 6, 16)
    bias = torch.randn(2, 6, 6)
    attend = {
        "sdpa": lambda: F.scaled_dot_product_attention(q, k, v, bias),
        "eager": lambda: (q @ k.mT / 4 + bias).softmax(-1) @ v,
        "flex": lambda: flex_attention(q, k, v, lambda score, b, h, i, j: score + bias[h, i, j]),
    }
    model, tau = Call(attend[kind]), torch.tensor([0.5, 3.0])
    with attention_temperature(model, tau):
        torch.testing.assert_close(model(), (q @ k.mT / 4 / tau[:, None, None] + bias).softmax(-1) @ v)


@pytest.mark.parametrize("kind", ["sdpa", "multihead"])
def test_fused_attention_stays_fused(kind):
    operations = []

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            operations.append(str(func))
            return func(*args, **kwargs or {})

    model = Attention() if kind == "sdpa" else nn.TransformerEncoderLayer(16, 2, 16, dropout=0.0)
    with attention_temperature(model, [0.5, 2.0]), Spy():
        model(torch.randn(2, 5, 16))
    assert any("flash_attention" in name for name in operations)
    assert not any("softmax" in name for name in operations)


def test_one_changes_no_bit():
    model = Tiny()
    assert torch.equal(loss_at(model, 1), model(BATCH))


def test_nested_blocks_multiply():
    model = Tiny()
    with attention_temperature(model, 0.25):
        nested = loss_at(model, {"blocks.0.attn": 2})
    assert nested == loss_at(model, {"blocks.0.attn": 0.5, "blocks.1.attn": 0.25}) != loss_at(model, 0.25)


@pytest.mark.parametrize(
    "tau",
    [
        {"*": 0.5, "*.1.*": 4},
        {"blocks": 0.5, "blocks.1": [4, 4]},
        {"blocks.1.attn": torch.tensor(4), "*": (0.5,)},
    ],
)
def test_a_layers_own_name_wins_and_then_the_last_match(tau):
    model = Tiny()
    assert loss_at(model, tau) == loss_at(model, {"blocks.0.attn": 0.5, "blocks.1.attn": 4.0})


def test_a_modules_second_attention_has_its_own_name():
    attend, x = F.scaled_dot_product_attention, torch.randn(1, 2, 5, 4)
    model = nn.Sequential(Call(lambda x: attend(x, x, x) * attend(x, x, x)))
    with attention_temperature(model, {"0/2": 2}):
        torch.testing.assert_close(model(x), attend(x, x, x) * attend(x / 2, x, x))
    with attention_temperature(model, {"0": 2}):
        torch.testing.assert_close(model(x), attend(x / 2, x, x) ** 2)


def test_other_models_and_copies_are_left_alone():
    model = Tiny()
    plain = model(BATCH)
    with attention_temperature(model, 0.1):
        assert copy.deepcopy(model)(BATCH) == plain != model(BATCH)


def test_a_compiled_model_is_tempered_and_then_is_not():
    model = Tiny()
    compiled = torch.compile(model, backend="eager")
    plain = compiled(BATCH)
    assert loss_at(compiled, {"blocks.0.attn": 0.2}) == loss_at(model, {"blocks.0.attn": 0.2}) != plain
    assert compiled(BATCH) == plain


@pytest.mark.parametrize("context", [torch.inference_mode, lambda: torch.autocast("cpu", torch.bfloat16)])
def test_inference_mode_and_autocast(context):
    model = Tiny()
    divided = copy.deepcopy(model)
    for block in divided.blocks:
        block.attn.qkv.weight.data[:16] *= 4
        block.attn.qkv.bias.data[:16] *= 4
    with context():
        assert loss_at(model, 0.25) == divided(BATCH)


def test_a_temperature_can_be_learned():
    model, tau = Tiny().double(), torch.tensor([0.7, 1.0], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda tau: loss_at(model, tau), tau)
    with attention_temperature(model, tau):
        model(BATCH).backward()
        torch.optim.SGD([tau], lr=10).step()
        stepped = model(BATCH)
    assert stepped == loss_at(model, tau.tolist()) != loss_at(model, [0.7, 1.0])


def test_the_monitor_sees_tempered_attention():
    model = Tiny()
    monitor = stabilizer.AttentionMonitor(model)
    with attention_temperature(model, 0.05):
        with monitor.watch(0):
            model(BATCH).backward()
        monitor.update(0)
        with stabilizer.measure(model) as layers:
            model(BATCH)
    torch.testing.assert_close(
        monitor.latest.layers["blocks.1.attn"].entropy, layers["blocks.1.attn"].entropy
    )


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_it_is_undone_after_an_exception(error):
    def fail(*_):
        raise error

    model = Tiny()
    plain = model(BATCH)
    with model.blocks[1].attn.out.register_forward_hook(fail), pytest.raises(error):
        loss_at(model, 0.1)
    assert nothing_attached()
    assert model(BATCH) == plain


@pytest.mark.parametrize(
    ("tau", "error", "message"),
    [
        *[(x, ValueError, "positive and finite") for x in (0, -1, math.inf, math.nan, 1e-60, 1e60, [1, 0])],
        ({"blocks.0.attn": -2}, ValueError, r"tau\['blocks.0.attn'\] must be positive"),
        *[(x, TypeError, "must be a number") for x in ("2", None, True)],
        *[(x, ValueError, "got shape") for x in ([], torch.ones(2, 2))],
        ({}, ValueError, "empty"),
        ({0: 2.0}, TypeError, "such as 'blocks.0.attn'"),
        ({"blocks.7.attn": 2}, ValueError, "unknown layer, 'blocks.7.attn'"),
    ],
)
def test_bad_values_are_refused_before_the_block_starts(tau, error, message):
    with pytest.raises(error, match=message):
        attention_temperature(Tiny(), tau).__enter__()
    assert nothing_attached()


@pytest.mark.parametrize(
    ("tau", "message"),
    [
        ([1, 2, 3], "3 values for 'blocks.0.attn', which has 2 heads"),
        ({"head": 2}, "matches no attention layer.*'blocks.0.attn'"),
        ({"blocks.0.attn/2": 2}, "matches no attention layer"),
    ],
)
def test_what_only_a_forward_pass_shows_is_refused_in_the_first(tau, message):
    model = Tiny()
    with pytest.raises(ValueError, match=message), attention_temperature(model, tau):
        model(BATCH)
        pytest.fail("the forward pass went through")
    assert nothing_attached()


def test_a_model_without_attention_is_refused():
    with pytest.raises(ValueError, match="Sequential has no attention"):
        attention_temperature(nn.Sequential(nn.Linear(2, 2), nn.Softmax(-1)), 2).__enter__()
    model = Call(lambda x: x.softmax(-1))
    with pytest.raises(ValueError, match="No attention ran in Call"), attention_temperature(model, 2):
        model(torch.ones(2, 3))


def test_a_block_that_never_calls_the_model_warns():
    model = Attention()
    with pytest.warns(UserWarning, match="tau had no effect"), attention_temperature(model, 2):
        copy.deepcopy(model)(torch.randn(1, 3, 16))


def test_attention_outside_any_module_call_is_an_error():
    model = Attention()
    with pytest.raises(ValueError, match=r"not model\.forward"), attention_temperature(model, 2):
        model.forward(torch.randn(1, 3, 16))


class FlashAttention(nn.Module):
    def forward(self, x):
        return x + 1


def handed_over(x):
    stabilizer.observe_attention(x[None], x[None])
    return x


@pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize(
    "build",
    [
        FlashAttention,
        lambda: Call(handed_over),
        lambda: Call(lambda x: ((x[None] @ x[None].mT).sin().softmax(-1) @ x[None])[0]),
        pytest.param(lambda: torch.jit.trace(Attention(), torch.randn(2, 5, 16)), marks=needs_torchscript),
    ],
    ids=["kernel", "handed-over", "untraceable", "torchscript"],
)
def test_attention_that_cannot_be_tempered_is_an_error_unless_left_out(build):
    model, x = nn.Sequential(Attention(), build()), torch.randn(2, 5, 16)
    with pytest.raises(ValueError, match="No temperature can be set on"), attention_temperature(model, 2):
        model(x)
    assert nothing_attached()
    with attention_temperature(model, {"*": 2, "1": 1}):
        left_out = model(x)
    with attention_temperature(model[0], 2):
        assert torch.equal(left_out, model(x))
