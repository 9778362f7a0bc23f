"""TransformerEngine's module, against a stand-in with its name, attributes and signature."""

import math
from enum import Enum
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import stabilizer
from stabilizer.capture import Unmeasurable
from stabilizer.capture.backends import Invocation
from stabilizer.capture.backends.transformer_engine import TransformerEngine
from stabilizer.stats.totals import attention_totals, layer_stats
from tests.capture.stand_ins import assert_stats, expected, maps
from tests.models import Attention

H, T, S, SCALE = 6, 9, 14, 0.3


class DotProductAttention(nn.Module):
    __module__ = "transformer_engine.pytorch.attention"

    def __init__(self, **settings):
        super().__init__()
        self.qkv_format, self.attn_mask_type, self.window_size = "sbhd", "causal", (-1, 0)
        self.attention_type, self.cp_group, self.softmax_offset, self.fp8 = "self", None, None, False
        self.unfused_attention = SimpleNamespace(softmax_scale=SCALE)
        self.num_attention_heads, self.tp_size = H, 1
        vars(self).update(settings)

    def forward(
        self, query_layer=None, key_layer=None, value_layer=None, attention_mask=None, qkv_format=None,
        cu_seqlens_q=None, cu_seqlens_kv=None, cu_seqlens_q_padded=None, cu_seqlens_kv_padded=None,
        max_seqlen_q=None, max_seqlen_kv=None, attn_mask_type=None, window_size=None,
        bottom_right_diagonal=None,
        checkpoint_core_attention=False, core_attention_bias_type="no_bias", core_attention_bias=None,
        alibi_slopes=None, fast_zero_fill=True, inference_params=None, qkv_layer=None, qkv_interleave_dim=-3,
    ):  # fmt: skip
        return query_layer


class TEDotProductAttention(DotProductAttention):
    __module__ = "megatron.core.extensions.transformer_engine"

    def forward(
        self, query, key, value, attention_mask, attn_mask_type, attention_bias=None, packed_seq_params=None
    ):
        return query


def stats(module, *args, **kwargs):
    assert TransformerEngine().matches_module(module)
    return layer_stats(attention_totals(TransformerEngine().read(Invocation(module, args, kwargs))))


def wanted(q, k, **options):
    return expected(
        q, [maps(a.double(), b.double(), scale=SCALE, **options) for a, b in zip(q, k, strict=True)]
    )


@pytest.fixture
def q():
    return 2 * torch.randn(2, T, H, 8) + 1


@pytest.fixture
def k():
    return torch.randn(2, S, 2, 8)


BIAS, SINKS = torch.randn(1, H, T, S, generator=torch.Generator().manual_seed(0)), torch.linspace(-1, 4, H)
USUAL_SLOPES = torch.tensor([2**-2, 2**-4, 2**-6, 2**-8, 2**-1, 2**-3])
FREE = {"attn_mask_type": "no_mask"}


@pytest.mark.parametrize(
    ("settings", "given", "meaning"),
    [
        ({}, {}, {"causal": True, "top_left": True}),
        ({}, FREE, {}),
        ({"window_size": (3, 0)}, {"attn_mask_type": "causal_bottom_right"}, {"window": (3, 0)}),
        ({}, FREE | {"window_size": (2, 1)}, {"window": (2, 1)}),
        (
            {"bottom_right_diagonal": False},
            FREE | {"window_size": (2, 1)},
            {"window": (2, 1), "top_left": True},
        ),
        ({"softmax_offset": SINKS}, FREE, {"sinks": SINKS}),
        (FREE, {"core_attention_bias_type": "alibi"}, {"slopes": USUAL_SLOPES}),
        (FREE, {"core_attention_bias_type": "alibi", "alibi_slopes": SINKS.abs()}, {"slopes": SINKS.abs()}),
        (
            FREE,
            {"core_attention_bias_type": "post_scale_bias", "core_attention_bias": BIAS},
            {"bias": BIAS[0]},
        ),
        (
            FREE,
            {"core_attention_bias_type": "pre_scale_bias", "core_attention_bias": BIAS},
            {"bias": SCALE * BIAS[0]},
        ),
        (FREE, {"attention_mask": BIAS > 1}, {}),
        (
            {"attn_mask_type": "arbitrary"},
            {"attention_mask": BIAS > 1},
            {"bias": torch.where(BIAS[0] > 1, -math.inf, 0)},
        ),
    ],
)
def test_settings_and_arguments(settings, given, meaning, q, k):
    found = stats(DotProductAttention(**settings), q.transpose(0, 1), k.transpose(0, 1), None, **given)
    assert_stats(found, wanted(q, k, **meaning))


def test_padding(q, k):
    module = DotProductAttention(qkv_format="bshd", attn_mask_type="padding")
    queries, keys = [q[0, :4], q[1]], [k[0], k[1, :5]]
    masks = [torch.arange(n) >= torch.tensor(ends).view(2, 1, 1, 1) for n, ends in ((T, (4, T)), (S, (S, 5)))]
    offsets = {"cu_seqlens_q": torch.tensor([0, 4, 4 + T]), "cu_seqlens_kv": torch.tensor([0, S, S + 5])}
    assert_stats(stats(module, q, k, k, tuple(masks)), wanted(queries, keys))
    assert_stats(stats(module, q, k, k, **offsets), wanted(queries, keys))
    found = stats(module, q, k, k, **offsets, attn_mask_type="padding_causal_bottom_right")
    assert_stats(found, wanted(queries, keys, causal=True))
    found = stats(
        module, qkv_layer=torch.stack([q] * 3, 2), attention_mask=masks[0], attn_mask_type="padding_causal"
    )
    assert_stats(found, wanted(queries, queries, causal=True))


def test_megatron_with_gaps_between_packed_sequences(k):
    q, k, kinds = torch.randn(S, H, 8), k[0], Enum("AttnMaskType", "causal")
    sums, starts = torch.tensor([0, 3, 8, 12]), torch.tensor([0, 4, 10, 14])
    packed = SimpleNamespace(
        qkv_format="thd", cu_seqlens_q=sums, cu_seqlens_kv=sums, max_seqlen_q=torch.tensor(6)
    )
    packed.cu_seqlens_q_padded = packed.cu_seqlens_kv_padded = starts
    found = stats(
        TEDotProductAttention(), q, k, k, None, attn_mask_type=kinds.causal, packed_seq_params=packed
    )
    assert_stats(found, wanted(*([x[:3], x[4:9], x[10:]] for x in (q, k)), causal=True))


class Wrapped(DotProductAttention):
    def forward(self, query_layer, key_layer, value_layer):
        return super().forward(2 * query_layer, key_layer, value_layer)


@pytest.mark.parametrize(
    ("module", "given", "reason"),
    [
        (DotProductAttention(), {"inference_params": object()}, "inference_params"),
        (DotProductAttention(cp_group=SimpleNamespace(size=lambda: 2)), {}, "context parallelism"),
        (DotProductAttention(fp8=True, fp8_meta={"recipe": SimpleNamespace(fp8_dpa=True)}), {}, "FP8"),
        (Wrapped(), {}, "its own forward"),
    ],
)
def test_what_cannot_be_read_is_declined(module, given, reason, q):
    with pytest.raises(Unmeasurable, match=reason):
        stats(module, q, q, q, **given)


def test_the_module_is_a_layer(q):
    model = nn.ModuleDict({"core": DotProductAttention(qkv_format="bshd")})
    with stabilizer.measure(model) as layers:
        model.core(q, q, q)
    assert_stats(layers["core"], wanted(q, q, causal=True))
    assert not TransformerEngine().matches_module(type("DotProductAttention", (nn.Module,), {})())


def test_a_temperature_is_refused_unless_it_is_for_another_layer(q):
    model = nn.ModuleDict({"core": DotProductAttention(qkv_format="bshd"), "other": Attention()})
    with pytest.raises(ValueError, match="opaque"), stabilizer.attention_temperature(model, 2.0):
        model.core(q, q, q)
    with stabilizer.attention_temperature(model, {"other": 2.0}), stabilizer.measure(model) as layers:
        model.core(q, q, q), model.other(torch.randn(1, 4, 16))
    assert_stats(layers["core"], wanted(q, q, causal=True))


def test_a_handover_before_the_module_makes_no_second_layer(q):
    class Outer(nn.Sequential):
        def forward(self, q):
            stabilizer.observe_attention(q, q, causal=True, scale=SCALE)
            return self[0](q, q, q)

    model = Outer(DotProductAttention(qkv_format="bshd"))
    with stabilizer.measure(model) as layers:
        model(q)
    assert list(layers) == [""]
    assert_stats(layers[""], wanted(q, q, causal=True))
