"""The search, the entropy targets and the moment estimate."""

import copy
import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stabilizer
from stabilizer import temperature
from stabilizer.temperature import attention_temperature
from tests.capture.zoo import ZOO, sharpen
from tests.models import Attention, Tiny, batches, nothing_attached


def student_and_loss(*taus):
    """The best temperatures are known: the loss is the distance from a copy with divided queries."""
    model = sharpen(nn.Sequential(*(Attention() for _ in taus)))
    teacher = copy.deepcopy(model)
    for layer, tau in zip(teacher, taus, strict=True):
        layer.qkv.weight.data[:16] /= tau
        layer.qkv.bias.data[:16] /= tau
    return model, list(torch.randn(2, 2, 8, 16)), lambda x: F.mse_loss(model(x), teacher(x))


def measured(model, run, tau, statistic):
    with attention_temperature(model, tau), stabilizer.measure(model) as layers:
        run()
    return torch.stack([getattr(stats, statistic) for stats in layers.values()])


@pytest.mark.parametrize("start", [1.0, 0.5, 3.0])
@pytest.mark.parametrize("best", [0.3, 0.95, 2.5])
def test_search_finds_a_known_optimum(best, start):
    model, data, loss = student_and_loss(best, best)
    found = temperature.search(model, iter(data), loss=loss, start=start)
    assert found.tau == pytest.approx(best, rel=0.02)
    assert found.baseline == pytest.approx(sum(loss(x).item() for x in data) / 2)
    assert found.loss == found.trials[found.tau] == min(found.trials.values())


def test_search_by_layer_finds_each_layers_optimum():
    (first, data, first_loss), (second, _, second_loss) = student_and_loss(2.0), student_and_loss(0.5)
    model = nn.ModuleList([first, second])
    found = temperature.search(model, data, loss=lambda x: first_loss(x) + second_loss(x), per="layer")
    assert found.tau == pytest.approx({"0.0": 2.0, "1.0": 0.5}, rel=0.02)
    with attention_temperature(model, found.tau):
        assert found.loss == pytest.approx(sum((first_loss(x) + second_loss(x)).item() for x in data) / 2)


def test_search_leaves_excluded_layers_alone():
    model, data, loss = student_and_loss(1.0, 3.0)
    assert temperature.search(model, data, loss=loss, exclude="0").tau == {"1": pytest.approx(3, rel=0.02)}


def test_search_keeps_one_unless_something_is_better():
    model, data, loss = student_and_loss(1.0)
    assert temperature.search(model, data, loss=loss, start=2).tau == 1
    assert temperature.search(model, data, loss=lambda x: 0 * loss(x), start=2).tau == 1
    assert temperature.search(model, data, loss=lambda x: math.nan if loss(x) else 5.0).tau == 1


def test_search_warns_at_its_bound():
    model, data, loss = student_and_loss(5.0)
    with pytest.warns(UserWarning, match="Widen bounds"):
        assert temperature.search(model, data, loss=loss, bounds=(0.5, 2)).tau == 2


@pytest.mark.parametrize(
    "choose",
    [
        lambda model, data: temperature.search(model, data, loss=lambda x: model(x) + torch.rand(())).tau,
        lambda model, data: temperature.for_entropy(model, data, 0.5),
    ],
)
def test_choosing_has_no_dropout_and_leaves_no_trace(choose):
    model = sharpen(Tiny(dropout=0.5))
    model.blocks[0].eval()
    modes, state = [m.training for m in model.modules()], torch.get_rng_state()
    found = choose(model, batches(1))
    assert modes == [m.training for m in model.modules()]
    assert torch.equal(state, torch.get_rng_state())
    assert all(p.grad is None for p in model.parameters())
    assert nothing_attached()
    torch.manual_seed(5)
    torch.testing.assert_close(found, choose(model.eval(), batches(1)))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"batches": []}, ValueError, "empty"),
        ({"batches": batches(1)[0]}, TypeError, r"\[batch\]"),
        ({"batches": itertools.repeat(batches(1)[0])}, ValueError, "more than 256"),
        ({"loss": lambda batch: batch}, TypeError, "one number"),
        ({"loss": lambda batch: Tiny()(batch)}, ValueError, "ran no attention"),
        ({"per": "head"}, ValueError, "per must be"),
        ({"bounds": (0, 2)}, ValueError, "bounds must be"),
        ({"start": 20}, ValueError, "bounds must be"),
        ({"start": math.nan}, ValueError, "bounds must be"),
    ],
)
@pytest.mark.filterwarnings("ignore:tau had no effect")
def test_search_refuses(changes, error, message):
    model = Tiny()
    with pytest.raises(error, match=message):
        temperature.search(model, **{"batches": batches(1), "loss": model} | changes)


@pytest.mark.parametrize("per", ["layer", "head"])
@pytest.mark.parametrize(
    ("name", "target"), [("llama/sdpa", 0.3), ("bert/eager", 0.9), ("transformer/train", 0.6)]
)
def test_a_target_entropy_is_reached(name, target, per):
    case = ZOO[name]()
    tau = temperature.for_entropy(case.model, [None], target, per=per, run=lambda _: case.run())
    found = measured(case.model, case.run, tau, "normalized_entropy")
    assert ((found if per == "head" else found.mean(1)) - target).abs().max() < 0.003


@pytest.mark.parametrize("scale", [0.01, 30])
def test_a_target_is_reached_from_uniform_and_from_saturated_attention(scale):
    model, x = nn.Sequential(Attention(), nn.LayerNorm(16), Attention()), torch.randn(4, 12, 16)
    for layer in model[::2]:
        layer.qkv.weight.data[:32] *= scale
    tau = temperature.for_entropy(model, [x], 0.5, per="head")
    assert (measured(model, lambda: model(x), tau, "normalized_entropy") - 0.5).abs().max() < 0.003


def test_an_unreachable_target_is_an_error_that_names_the_layer():
    model = Tiny()
    model.blocks[1].attn.qkv.weight.data.zero_()  # all keys are equal
    with pytest.raises(ValueError, match=r"'blocks.1.attn' an entropy of 0.500: it ended at 1.000"):
        temperature.for_entropy(model, batches(1), 0.5)
    assert list(temperature.for_entropy(model, batches(1), 0.5, exclude="blocks.1")) == ["blocks.0.attn"]


@pytest.mark.parametrize("target", [0, 1, 2.3, math.nan, "0.5"])
def test_a_target_is_a_normalised_entropy(target):
    with pytest.raises(ValueError, match="normalised entropy"):
        temperature.for_entropy(Tiny(), batches(1), target)


def test_the_length_correction_holds_entropy_on_fresh_sequences():
    model = ZOO["llama/sdpa"]().model

    def text(count, length):
        return {"input_ids": torch.randint(50, (count, length))}

    tau = temperature.for_length(model, [text(8, 128)], reference=[text(64, 16)])
    short, long = text(64, 16), text(8, 128)
    wanted = measured(model, lambda: model(**short), 1, "entropy").mean(1)
    plain, yarn, held = (
        measured(model, lambda: model(**long), t, "entropy").mean(1) - wanted
        for t in (1, temperature.yarn(8), tau)
    )
    assert held.abs().max() < 0.1
    assert (plain > 1).all()
    assert ((plain > yarn) & (yarn > held)).all()


def test_yarn():
    assert 1 / temperature.yarn(math.e**2) == pytest.approx(1.44)
    assert temperature.yarn(1) == temperature.yarn(0.25) == 1
    with pytest.raises(ValueError, match="positive and finite"):
        temperature.yarn(0)


class Similarity(nn.Module):
    """Queries equal to keys, as in the theory's layer."""

    def __init__(self, fused):
        super().__init__()
        self.fused = fused

    def forward(self, x, mask=None, sign=1):
        if self.fused:
            return F.scaled_dot_product_attention(sign * x, x, x, mask)
        scores = sign * x @ x.mT / x.shape[-1] ** 0.5
        return (scores if mask is None else scores.masked_fill(~mask, -math.inf)).softmax(-1) @ x


@pytest.mark.parametrize("fused", [True, False])
def test_the_moment_estimate_follows_the_input_covariance(fused):
    # With covariance c·I, V grows as c² and D as c.
    reference, shifted = torch.randn(2, 8, 1, 150, 50)
    found = temperature.moment_estimate(Similarity(fused), [shifted * 2**0.5], reference=[reference])
    assert found == pytest.approx(2, rel=0.03)


@pytest.mark.parametrize("fused", [True, False])
def test_the_moment_estimate_skips_padding(fused):
    x = torch.randn(2, 2, 9, 4)
    padded = {"x": torch.cat([x, 9 * x], 2), "mask": (torch.arange(18) < 9).view(1, 1, 1, 18)}
    assert temperature.moment_estimate(Similarity(fused), [padded], reference=[x]) == pytest.approx(
        1, rel=1e-5
    )


def test_there_is_no_moment_estimate_when_queries_avoid_their_own_keys():
    x = torch.randn(2, 2, 9, 4)
    with pytest.raises(ValueError, match="no moment estimate on batches"):
        temperature.moment_estimate(Similarity(True), [{"x": x, "sign": -1}], reference=[x])


@pytest.mark.download
def test_every_head_of_a_pretrained_model_reaches_its_target():
    from transformers import AutoModel, AutoTokenizer

    name = "openai-community/gpt2"
    model = AutoModel.from_pretrained(name)
    text = "Some heads look only at the token before, while others spread over all that they can see."
    batch = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt")
    tau = temperature.for_entropy(model, [batch], 0.6, per="head")
    assert (measured(model, lambda: model(**batch), tau, "normalized_entropy") - 0.6).abs().max() < 0.01
