import pytest
import torch

import stabilizer
from tests.capture.zoo import ZOO, Case
from tests.models import nothing_attached

pytestmark = pytest.mark.filterwarnings("error:stabilizer")


@pytest.fixture(params=ZOO)
def case(request):
    return ZOO[request.param]()


def assert_agrees_with_own_maps(case, *, normalized=False):
    with stabilizer.measure(case.model) as layers:
        case.run()
    for stats, (weights, real) in zip(layers.values(), case.maps(), strict=True):
        weights = weights.detach().double().transpose(1, 2)  # [B, T, H, S]
        rows = weights.flatten(0, 1) if real is None else weights[real]
        entropy = torch.special.entr(rows).sum(-1)
        torch.testing.assert_close(stats.entropy.double(), entropy.mean(0), atol=1e-4, rtol=0)
        if normalized:
            expected = entropy.sum(0) / (rows > 0).sum(-1).double().log().sum(0)
            torch.testing.assert_close(stats.normalized_entropy.double(), expected, atol=1e-4, rtol=0)
        assert stats.q_similarity.shape == stats.max_logit.shape == stats.entropy.shape


def test_entropy_equals_the_models_own_maps(case):
    # Swin separates windows by -100, a bias and not a mask, so zero weights do not count its visible keys.
    assert_agrees_with_own_maps(case, normalized="Swin" not in type(case.model).__name__)


def test_outputs_and_gradients_are_unchanged(case):
    def step():
        torch.manual_seed(1)
        case.model.zero_grad()
        output = case.run()
        if output.requires_grad:
            output.square().sum().backward()
        return output, [p.grad for p in case.model.parameters()], torch.get_rng_state()

    plain = step()
    with stabilizer.measure(case.model):
        watched = step()
    torch.testing.assert_close(watched, plain, atol=0, rtol=0)


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_no_hook_survives_an_exception(case, error):
    def fail(*_):
        raise error

    hooks = [module.register_forward_hook(fail) for module in case.model.modules()]
    with pytest.raises(error), stabilizer.measure(case.model):
        case.run()
    for hook in hooks:
        hook.remove()
    assert nothing_attached()
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in case.model.modules())


@pytest.mark.parametrize("masking", ["right", "left-causal", "cross"])
@pytest.mark.parametrize(
    "style", ["matmul", "in-place", "einsum", "einsum-keys-inside", "baddbmm", "bmm-heads-first"]
)
def test_handwritten_attention_gives_the_same_statistics_as_fused(style, masking):
    def stats(style):
        torch.manual_seed(0)
        case = ZOO[f"{style}/{masking}"]()
        with stabilizer.measure(case.model) as layers:
            case.run()
        return vars(layers[""])

    torch.testing.assert_close(stats(style), stats("sdpa"))


@pytest.mark.download
@pytest.mark.parametrize(
    "name", ["openai-community/gpt2", "distilbert/distilbert-base-uncased", "google/vit-base-patch16-224"]
)
def test_pretrained_models_agree_with_their_own_maps(name):
    from transformers import AutoModel, AutoTokenizer

    model, twin = (AutoModel.from_pretrained(name, attn_implementation=how) for how in ("sdpa", "eager"))
    if "vit" in name:
        inputs, real = {"pixel_values": torch.randn(1, 3, 224, 224)}, None
    else:
        tokenizer = AutoTokenizer.from_pretrained(name)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        texts = [
            "Attention that saturates stops learning long before the loss shows it. " * 8,
            "A short one.",
        ]
        inputs = tokenizer(texts, padding=True, return_tensors="pt", return_token_type_ids=False)
        real = inputs["attention_mask"].bool()

    def maps():
        return [(weights, real) for weights in twin(**inputs, output_attentions=True).attentions]

    with torch.no_grad():
        assert_agrees_with_own_maps(Case(model, lambda: model(**inputs), maps))
        assert_agrees_with_own_maps(Case(twin, lambda: twin(**inputs), maps))
