"""On every model, a clipped head's max logit is the limit and the others stay, or the layer is declined."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stabilizer
from tests.capture.zoo import DECODER, ZOO, sharpen
from tests.models import Tiny, batches
from tests.qk_clip.clipping import Joint, check_each_layer, clip_again, clip_once, max_logits

DECLINED = {
    "sink": "sink",
    "t5/": "position bias",
    "timm-swin": "position bias",
    "gemma2/eager-softcap": "soft cap",
}
DECLINED |= {"transformer/fast-path": "frozen"}


@pytest.mark.parametrize("name", ZOO)
def test_the_zoo(name):
    torch.manual_seed(0)
    case = ZOO[name]()
    declined = check_each_layer(case.model, case.run)
    reason = next((reason for start, reason in DECLINED.items() if name.startswith(start)), None)
    layers = [
        layer for layer in max_logits(case.model, case.run) if "EncDec" not in layer
    ]  # T5's has no bias
    assert list(declined) == (layers if reason else [])
    assert all(reason in message for message in declined.values())


LATENT = {"kv_lora_rank": 6, "qk_nope_head_dim": 6, "qk_rope_head_dim": 4, "v_head_dim": 6, "head_dim": 4}
LATENT |= {"num_key_value_heads": 4, "first_k_dense_replace": 2}


def decoder(kind, implementation="sdpa", **changes):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    settings = DECODER | {"pad_token_id": 0} | changes
    config = transformers.AutoConfig.for_model(kind, **{k: v for k, v in settings.items() if v != "default"})
    model = sharpen(transformers.AutoModel.from_config(config, attn_implementation=implementation).eval())
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            nn.init.normal_(parameter, std=0.3)
    return model, partial(model, torch.randint(50, (2, 9)))


def scaled_by(model, run, name, limit=0.01):
    """What one clip multiplies each row of this weight by, and each head's factor on its logits."""
    before, (layer, logits) = model.get_parameter(name).clone(), next(iter(max_logits(model, run).items()))
    clip_once(model, run, limit, include=layer)
    ratios = model.get_parameter(name).detach() / before.detach()
    return ratios.reshape(len(ratios), -1)[:, 0], limit / logits


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("qwen2", {}),  # biases
        ("phi3", {}),  # fused, with grouped queries
        ("gpt_neox", {"head_dim": "default"}),  # interleaved by head
        ("falcon", {"head_dim": "default", "new_decoder_architecture": True, "num_kv_heads": 2}),  # by group
        ("gpt_bigcode", {"head_dim": "default"}),  # one key head
        ("deepseek_v3", LATENT | {"q_lora_rank": 6}),
        ("deepseek_v3", LATENT | {"q_lora_rank": None}),
    ],
)
def test_other_layouts(kind, changes, implementation):
    assert check_each_layer(*decoder(kind, implementation, **changes)) == {}


@pytest.mark.parametrize(
    ("kind", "changes", "reason"),
    [
        ("qwen3", {}, "QK-norm"),
        ("olmo2", {}, "QK-norm"),
        ("gemma2", {"attn_logit_softcapping": 50.0}, "soft cap"),
        ("bloom", {"head_dim": "default"}, "position bias"),
    ],
)
def test_what_no_scaling_reaches_is_declined(kind, changes, reason):
    declined = check_each_layer(*decoder(kind, "eager", **changes))
    assert len(declined) == 2 and all(reason in message for message in declined.values())


def test_queries_and_keys_share_the_factor_and_values_stay():
    torch.manual_seed(0)
    model = Tiny()
    for name in ("weight", "bias"):
        rows, factors = scaled_by(model, partial(model, batches(1)[0]), f"blocks.0.attn.qkv.{name}")
        torch.testing.assert_close(
            rows, torch.cat([factors.sqrt().repeat_interleave(8)] * 2 + [torch.ones(16)])
        )
        model = Tiny()


def test_with_shared_keys_only_the_queries_are_scaled():
    rows, factors = scaled_by(*decoder("llama"), "layers.0.self_attn.q_proj.weight")
    torch.testing.assert_close(rows, factors.repeat_interleave(8))
    assert (scaled_by(*decoder("llama"), "layers.0.self_attn.k_proj.weight")[0] == 1).all()


def test_latent_attention_is_scaled_as_in_kimi_k2():
    def of(name):
        return scaled_by(
            *decoder("deepseek_v3", **LATENT, q_lora_rank=6), f"layers.0.self_attn.{name}.weight"
        )

    rows, factors = of("q_b_proj")
    torch.testing.assert_close(rows.view(4, 10), factors[:, None] ** torch.tensor([0.5] * 6 + [1.0] * 4))
    torch.testing.assert_close(
        of("kv_b_proj")[0].view(4, 12), factors[:, None] ** torch.tensor([0.5] * 6 + [0] * 6)
    )
    assert (of("kv_a_proj_with_mqa")[0] == 1).all() and (of("q_a_proj")[0] == 1).all()


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
@pytest.mark.parametrize("side", [1, -1])
@pytest.mark.parametrize(
    ("kind", "changes"), [("qwen2", {}), ("llama", {}), ("mistral", {"sliding_window": 4})]
)
def test_a_batch_that_is_mostly_padding(kind, changes, side, implementation):
    """The padding's embedding is zero, as in a new model, so only biases make its queries."""
    model, _ = decoder(kind, implementation, **changes)
    model.embed_tokens.weight.data[0] = 0
    real = torch.arange(200).flip([0] * (side < 0)) < torch.tensor([2] * 5 + [9])[:, None]
    assert check_each_layer(model, partial(model, torch.randint(1, 50, (6, 200)) * real, real.long())) == {}


@pytest.mark.parametrize("written_out", [False, True])
def test_a_single_token_with_projections_of_its_own(written_out):
    torch.manual_seed(0)
    model, x = Joint(written_out), torch.randn(2, 100, 8)
    assert check_each_layer(model, partial(model, x, 9 * torch.randn(2, 1, 8))) == {}


class Kernel(nn.Module):
    def forward(self, q, k):
        return F.scaled_dot_product_attention(q, k, torch.ones_like(k))


class Unusual(nn.Module):
    """The attention itself is in a module without weights."""

    def __init__(self, style, heads=3):
        super().__init__()
        self.style, self.heads, self.kernel = style, heads, Kernel()
        self.weight = nn.Parameter(torch.randn(2, 8, heads, 4))
        self.conv, self.own = nn.Conv1d(8, 8 * heads, 3), nn.ModuleList(nn.Linear(8, 4) for _ in range(heads))
        self.norm, self.shared = nn.LayerNorm(8), nn.Linear(8, 4 * heads)

    def forward(self, x):
        x = self.norm(x) * (torch.arange(8) > 2)  # some inputs are always zero
        shared = self.shared(x).unflatten(-1, (self.heads, 4)).transpose(1, 2)
        q, k = {
            "einsum": lambda: torch.einsum("bte,nehd->nbhtd", x, self.weight),
            "convolution": lambda: self.conv(x.mT).unflatten(1, (2, self.heads, 4)).mT.unbind(1),
            "a layer for each head": lambda: (torch.stack([one(x) for one in self.own], 1), shared),
            "queries as keys": lambda: (shared, shared),
        }[self.style]()
        return self.kernel(q, k)


@pytest.mark.parametrize("heads", [1, 3, 9])
@pytest.mark.parametrize("style", ["einsum", "convolution", "a layer for each head", "queries as keys"])
def test_unusual_projections(style, heads):
    torch.manual_seed(0)
    model = Unusual(style, heads)
    assert check_each_layer(model, partial(model, torch.randn(2, 7, 8))) == {}


def test_rows_are_found_in_weights_that_start_at_zero():
    torch.manual_seed(0)
    model, batch = Tiny(layers=1), batches(1)[0]
    trained, qkv = Tiny(layers=1).state_dict(), model.blocks[0].attn.qkv
    nn.init.zeros_(qkv.weight), nn.init.zeros_(qkv.bias)
    monitor, said = clip_once(model, partial(model, batch), 0.1, every_n_steps=1)
    model.load_state_dict(trained)
    clip_again(monitor, 1, partial(model, batch))
    (after,) = max_logits(model, partial(model, batch)).values()
    assert not said and after.tolist() == pytest.approx([0.1, 0.1], rel=1e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("autocast", [False, True])
def test_half_precision(dtype, autocast):
    model, run = decoder("qwen2")
    run = torch.autocast("cpu", dtype)(run) if autocast else run
    assert check_each_layer(model if autocast else model.to(dtype), run, tolerance=0.02) == {}


def test_lora_is_clipped_with_its_base_and_declined_while_that_is_frozen():
    peft = pytest.importorskip("peft")
    model, run = decoder("llama")
    peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False), model)
    assert ["frozen" in message for message in check_each_layer(model, run).values()] == [True, True]
    assert check_each_layer(model.requires_grad_(), run) == {}


class Int8(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.weight = nn.Parameter((layer.weight * 100).to(torch.int8), requires_grad=False)

    def forward(self, x):
        return F.linear(x, self.weight.float() / 100)


def test_one_layer_is_named_at_the_start_and_the_other_is_clipped():
    torch.manual_seed(0)
    model = Tiny()
    model.blocks[1].attn.qkv = Int8(model.blocks[1].attn.qkv)
    monitor, said = clip_once(model, partial(model, batches(1)[0]), 0.1)
    assert said == ["stabilizer cannot clip 'blocks.1.attn': its weights are quantised."]
    assert monitor.latest.clipped_heads == 2


@pytest.mark.parametrize(
    "name", ["llama/sdpa", "gpt2/eager", "mha/cross", "mha/separate-projections", "bert/sdpa"]
)
def test_under_the_wrapper_of_sigma_reparam(name):
    torch.manual_seed(0)
    case = ZOO[name]()
    stabilizer.sigma_reparam(case.model)
    keys = list(case.model.state_dict())
    assert check_each_layer(case.model, case.run) == {} and list(case.model.state_dict()) == keys
    clipped = max_logits(case.model, case.run)
    stabilizer.merge_reparam(case.model)
    torch.testing.assert_close(max_logits(case.model, case.run), clipped)
