import copy
import math
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import stabilizer
from tests.capture.zoo import RIGHT, ZOO, hugging_face
from tests.models import (
    Attention,
    Tiny,
    assert_matches,
    batches,
    causal,
    needs_torchscript,
    nothing_attached,
    reference,
)

pytestmark = pytest.mark.filterwarnings("error:stabilizer")


class Call(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args, **kwargs):
        return self.function(*args, **kwargs)


def measured(function, *args, **kwargs):
    model = Call(function)
    with stabilizer.measure(model) as layers:
        model(*args, **kwargs)
    return layers


def test_names_are_in_call_order_and_filled_at_the_end():
    model = nn.ModuleDict({"late": Attention(), "early": Attention()})
    with stabilizer.measure(model) as layers:
        model["late"](model["early"](torch.randn(1, 4, 16)))
        assert not layers
    assert list(layers) == ["early", "late"]


def test_a_module_called_twice_at_different_lengths_is_pooled_by_query():
    model, short, long = Attention(), torch.randn(2, 3, 16), torch.randn(2, 9, 16)
    with stabilizer.measure(model) as layers:
        model(short), model(long)
    parts = [
        reference(*model.split(x)[:2], causal(x.shape[1]))["entropy"] * x.shape[1] for x in (short, long)
    ]
    assert_matches(layers[""], {"entropy": sum(parts) / 12})


def test_two_attentions_in_one_forward_stay_apart():
    q, k = torch.randn(2, 1, 2, 5, 4)
    layers = measured(lambda: [F.scaled_dot_product_attention(x, k, k) for x in (q, 5 * q)])
    assert_matches(layers[""], reference(q, k))
    assert_matches(layers["/2"], reference(5 * q, k))


def test_padding_does_not_change_entropy():
    model, x = Attention(), torch.randn(3, 8, 16)
    with stabilizer.measure(model) as padded:
        model(x, RIGHT[:, None, None])
    with stabilizer.measure(model) as alone:
        for row, real in zip(x, RIGHT, strict=True):
            model(row[real][None], torch.ones(1, 1, dtype=torch.bool))
    torch.testing.assert_close(vars(padded[""]), vars(alone[""]))


def test_padding_is_recognised_through_lora_adapters():
    peft = pytest.importorskip("peft")
    case = hugging_face("llama", "sdpa")
    with stabilizer.measure(case.model) as plain:
        case.run()
    peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["q_proj", "v_proj"]), case.model)
    with stabilizer.measure(case.model) as adapted:
        case.run()
    torch.testing.assert_close([vars(s) for s in adapted.values()], [vars(s) for s in plain.values()])


@pytest.mark.parametrize(("bias", "diagonal"), [(causal_upper_left, 0), (causal_lower_right, 4)])
def test_causal_bias(bias, diagonal):
    q, k = torch.randn(2, 2, 3, 4), torch.randn(2, 2, 7, 4)
    layers = measured(F.scaled_dot_product_attention, q, k, k, bias(3, 7))
    assert_matches(layers[""], reference(q, k, torch.ones(3, 7, dtype=torch.bool).tril(diagonal)))


@pytest.mark.parametrize("lead", [(), (3,), (3, 1, 2)])
def test_fused_attention_with_any_number_of_axes(lead):
    q, k = torch.randn(2, *lead, 5, 4)
    heads = lead[-1] if len(lead) > 1 else 1
    layers = measured(F.scaled_dot_product_attention, query=q, key=k, value=k, attn_mask=causal(5), scale=0.3)
    assert_matches(
        layers[""], reference(q.view(-1, heads, 5, 4), k.view(-1, heads, 5, 4), causal(5), scale=0.3)
    )


def test_subtracting_the_row_maximum_does_not_hide_the_max_logit():
    def attend(q, k):
        scores = q @ k.mT / 2
        scores -= scores.amax(-1, keepdim=True)
        return scores.softmax(-1) @ k

    q, k = torch.randn(2, 2, 2, 5, 4)
    assert_matches(measured(attend, q, k)[""], reference(q, k))


def test_handwritten_logits_far_below_zero_are_not_taken_for_a_mask():
    q, k = 100 * torch.randn(2, 2, 2, 6, 4)
    layers = measured(lambda: (q @ k.mT / 2).masked_fill(~causal(6), -math.inf).softmax(-1) @ k)
    assert_matches(layers[""], reference(q, k, causal(6)))


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention():
    q, k = torch.randn(2, 4, 20, 16), torch.randn(2, 2, 20, 16)
    slopes, lengths = torch.rand(4), torch.tensor([20, 11])
    options = {
        "score_mod": lambda score, b, h, i, j: torch.where(j <= i, score + slopes[h] * (j - i), -math.inf),
        "block_mask": create_block_mask(lambda b, h, i, j: j < lengths[b], 2, None, 20, 20, "cpu"),
        "enable_gqa": True,
    }
    model = Call(flex_attention)
    with stabilizer.measure(model) as layers:
        output = model(q, k, k, **options)
    real, distance = torch.arange(20) < lengths[:, None], torch.arange(20) - torch.arange(20)[:, None]
    expected = reference(
        q, k, real[:, None, None] & causal(20), bias=slopes[:, None, None] * distance, real=real
    )
    assert_matches(layers[""], expected)
    assert torch.equal(output, model(q, k, k, **options))


@pytest.mark.parametrize("keys", [5, 8])
def test_an_opaque_kernel_can_hand_over_q_and_k(keys):
    q, k = torch.randn(2, 5, 4, 8), torch.randn(2, keys, 2, 8)
    stabilizer.observe_attention(q, k)  # nobody is measuring
    layers = measured(stabilizer.observe_attention, q, k, causal=True)
    visible = torch.ones(5, keys, dtype=torch.bool).tril(keys - 5)
    assert_matches(layers[""], reference(q.transpose(1, 2), k.transpose(1, 2), visible))


def test_an_opaque_kernel_beside_visible_attention_is_reported():
    class FlashAttention(nn.Module):
        def forward(self, x):
            return x + 1

    model = nn.Sequential(Attention(), FlashAttention())
    with pytest.warns(match="cannot measure '1'.*observe_attention"), stabilizer.measure(model) as layers:
        model(torch.randn(1, 4, 16))
    assert layers["0"].entropy is not None
    assert layers["1"] == stabilizer.LayerStats()


def test_no_attention_is_a_warning():
    with pytest.warns(match="found no attention in Call"):
        assert not measured(lambda x: x.softmax(-1) @ x, torch.randn(2, 3, 3))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@needs_torchscript
def test_torchscript_is_reported():
    x = torch.randn(1, 4, 16)
    model = nn.Sequential(torch.jit.trace(Attention().eval(), x))
    with pytest.warns(match="TorchScript"), stabilizer.measure(model):
        output = model(x)
    torch.testing.assert_close(output, model(x))


def test_jagged_tensors_are_reported():
    q = torch.nested.nested_tensor(
        [torch.randn(3, 2, 8), torch.randn(5, 2, 8)], layout=torch.jagged
    ).transpose(1, 2)
    with pytest.warns(match="jagged"):
        assert measured(F.scaled_dot_product_attention, q, q, q)[""].entropy is None


def test_include_and_exclude():
    model = Tiny(layers=3)
    with stabilizer.measure(model, include="blocks.*", exclude=["blocks.1"]) as layers:
        model(batches(1)[0])
    assert list(layers) == ["blocks.0.attn", "blocks.2.attn"]
    with (
        pytest.raises(ValueError, match="include='block' matches no module"),
        stabilizer.measure(model, include="block"),
    ):
        pass
    assert nothing_attached()


def test_other_models_and_copies_are_not_measured():
    model, x = Attention(), torch.randn(1, 4, 16)
    with stabilizer.measure(model) as layers:
        model(x)
        copy.deepcopy(model)(10 * x)
    assert_matches(layers[""], reference(*model.split(x)[:2], causal(4)))


def test_a_call_from_another_thread_is_measured():
    model, x = Attention(), torch.randn(1, 4, 16)
    with stabilizer.measure(model) as layers:
        worker = threading.Thread(target=model, args=(x,))
        worker.start()
        worker.join()
    assert_matches(layers[""], reference(*model.split(x)[:2], causal(4)))


@pytest.mark.parametrize("name", ["in-place/right", "mha/causal", "transformer/fast-path", "llama/eager"])
def test_inference_mode_and_nested_blocks_give_the_same_numbers(name):
    case = ZOO[name]()
    with stabilizer.measure(case.model) as plain:
        case.run()
    with (
        torch.inference_mode(),
        stabilizer.measure(case.model) as outer,
        stabilizer.measure(case.model) as inner,
    ):
        case.run()
    for layers in (outer, inner):
        torch.testing.assert_close([vars(s) for s in layers.values()], [vars(s) for s in plain.values()])


@pytest.mark.parametrize("name", ["mha/separate-projections", "sink/right", "gpt2/eager"])
def test_gradients_are_unchanged_under_autocast(name):
    case = ZOO[name]()

    def gradients():
        with torch.autocast("cpu"):
            loss = case.run().float().square().sum() + case.run().float().sum()
        return torch.autograd.grad(loss, list(case.model.parameters()), allow_unused=True)

    plain = gradients()
    with stabilizer.measure(case.model):
        torch.testing.assert_close(gradients(), plain, atol=0, rtol=0)


@pytest.mark.filterwarnings("ignore:flex_attention called without", "ignore:The .grad attribute")
def test_a_bias_captured_by_a_flex_score_mod_keeps_its_gradient(monkeypatch):
    # PyTorch refuses flex's backward on a CPU, although its unfused form runs there.
    monkeypatch.setattr("torch.nn.attention.flex_attention._validate_device", lambda *_: None)
    q, bias = torch.randn(1, 2, 8, 16, requires_grad=True), torch.randn(2, 8, requires_grad=True)
    model = Call(lambda: flex_attention(q, q, q, lambda score, b, h, i, j: score + bias[h, j]))
    plain = torch.autograd.grad(model().square().sum(), (q, bias))
    with stabilizer.measure(model) as layers:
        watched = torch.autograd.grad(model().square().sum(), (q, bias))
    torch.testing.assert_close(watched, plain, atol=0, rtol=0)
    assert_matches(layers[""], reference(q, q, bias=bias.detach()[:, None]))


@pytest.mark.parametrize(
    "name", ["sdpa/right", "sdpa/cross", "baddbmm/cross", "mha/cross", "bert/sdpa", "t5/eager"]
)
def test_sigma_reparam_changes_no_statistic(name):
    case = ZOO[name]()
    with stabilizer.measure(case.model) as plain:
        case.run()
    with stabilizer.measure(stabilizer.sigma_reparam(case.model)) as wrapped:
        case.run()
    torch.testing.assert_close(
        *([vars(s) for s in layers.values()] for layers in (wrapped, plain)), atol=1e-4, rtol=1e-4
    )


def test_linear_attention_is_not_taken_for_softmax_attention():
    q, k, v = torch.randn(3, 2, 2, 6, 4)
    with pytest.warns(match="found no attention"):
        assert not measured(lambda: q.softmax(-1) @ (k.softmax(-2).mT @ v))


def test_scores_that_pass_through_an_unknown_operation_are_still_measured():
    q, k = torch.randn(2, 2, 2, 6, 4)
    layers = measured(lambda: (q @ k.mT / 2).neg().neg().masked_fill(~causal(6), -1e9).softmax(-1) @ k)
    assert_matches(layers[""], reference(q, k, causal(6)), ["entropy", "normalized_entropy", "max_logit"])
    assert layers[""].q_similarity is None


def test_a_module_that_only_returns_the_weights():
    class DotProductAttention(nn.Module):
        def forward(self, q, k):
            return (q @ k.mT / 2).softmax(-1)

    model, (q, k) = DotProductAttention(), torch.randn(2, 2, 2, 6, 4)
    with stabilizer.measure(model) as layers:
        model(q, k)
    assert_matches(layers[""], reference(q, k))
