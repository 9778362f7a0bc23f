import math
from contextlib import nullcontext
from functools import partial
from inspect import signature
from itertools import accumulate

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention.varlen import varlen_attn
from torch.utils.checkpoint import checkpoint

import stabilizer
from stabilizer.capture import Unmeasurable
from stabilizer.capture.backends.fused_kernels import FusedKernels
from stabilizer.capture.tracing.origins import Origins
from stabilizer.stats.totals import attention_totals, layer_stats
from tests.capture import stand_ins
from tests.capture.stand_ins import assert_stats, expected, flash_attn_func, flash_attn_varlen_func, maps, run

H, D = 4, 8
SLOPES, SINKS = torch.tensor([0.5, 0.25, 0.1, 0.0]), torch.tensor([3.0, 0.0, -1.0, 8.0])
aten = torch.ops.aten


class Attention(nn.Module):
    def __init__(self, kernel):
        super().__init__()
        self.kernel = kernel

    def forward(self, *inputs):
        return self.kernel(*inputs)


def measured(kernel, *inputs):
    model = nn.ModuleDict({"attn": Attention(kernel)})
    with stabilizer.measure(model) as layers:
        model.attn(*inputs)
    return layers


def offsets(lengths):
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)


class Batch:
    """q, k and v with grouped queries: dense if all lengths are given as one number, else packed."""

    def __init__(self, queries, keys=None):
        self.offsets = (None, None)
        if isinstance(queries, int):
            shapes = (2, queries), (2, keys or queries)
        else:
            first = offsets(queries)
            self.offsets = first, first if keys is None else offsets(keys)
            shapes = (sum(queries),), (sum(keys or queries),)
        self.packing = (
            *self.offsets,
            *(n if isinstance(n, int) else max(n) for n in (queries, keys or queries)),
        )
        self.inputs = [(2 * torch.randn(*shapes[0], H, D) + 1), *torch.randn(2, *shapes[1], 2, D)]

    def expected(self, slopes=None, **options):
        q, k = (stand_ins.sequences(x.double(), at) for x, at in zip(self.inputs, self.offsets, strict=False))
        slopes = [None] * len(q) if slopes is None else slopes.expand(len(q), H)
        logits = [maps(a, b, slopes=s, **options) for a, b, s in zip(q, k, slopes, strict=True)]
        return expected(q, logits, sink="sinks" in options)


def flash_2(batch, q, k, v, scale=None, causal=False, window=(-1, -1), cap=0.0, slopes=None):
    if q.ndim == 4:
        return flash_attn_func(q, k, v, 0.0, scale, causal, window, cap, slopes)
    return flash_attn_varlen_func(q, k, v, *batch.packing, 0.0, scale, causal, window, cap, slopes)


def flash_3(batch, q, k, v, scale=None, causal=False, window=(-1, -1), cap=0.0, sinks=None, **others):
    others |= {
        "softmax_scale": scale,
        "window_size_left": window[0],
        "window_size_right": window[1],
        "softcap": cap,
    }
    others |= dict(
        zip(("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k"), batch.packing, strict=True)
    )
    if sinks is None:
        return run(torch.ops.flash_attn_3._flash_attn_forward.default, q, k, v, causal=causal, **others)
    return run(torch.ops._vllm_flash_attn3_1a2b3c.fwd, q, k, v, is_causal=causal, s_aux=sinks, **others)


def xformers(batch, q, k, v, scale=0.3, causal=False, window=(-1, -1)):
    rest = (*batch.offsets, None, *batch.packing[2:], 0.0, scale, causal, *window, False, None)
    return run(torch.ops.xformers_flash.flash_fwd, q, k, v, *rest)


LENGTHS = {
    "square": (40,),
    "fewer queries": (7, 20),
    "more queries": (20, 7),
    "packed": ([5, 150, 1, 0, 40, 37],),
    "packed with other keys": ([5, 9, 3, 0, 60], [8, 4, 0, 3, 140]),
}
FORMS = {
    "plain": (flash_2, {}),
    "causal": (flash_2, {"causal": True, "scale": 0.2}),
    "causal window": (flash_2, {"causal": True, "window": (3, 3)}),
    "two-sided window": (flash_2, {"window": (2, 4)}),
    "window open to the right": (flash_3, {"window": (2, -1)}),
    "cap and ALiBi": (flash_2, {"cap": 2.0, "slopes": SLOPES}),
    "flash 3": (flash_3, {"causal": True, "cap": 5.0}),
    "hub build with sinks": (flash_3, {"window": (6, 3), "sinks": SINKS}),
    "xFormers": (xformers, {"scale": 0.3, "causal": True, "window": (4, -1)}),
}


@pytest.mark.parametrize("lengths", LENGTHS)
@pytest.mark.parametrize("form", FORMS)
def test_a_kernel_is_measured_and_left_as_it_is(form, lengths):
    (kernel, options), batch = FORMS[form], Batch(*LENGTHS[lengths])
    model, results = Attention(partial(kernel, batch, **options)), []
    for watch in (nullcontext(), stabilizer.measure(model)):
        inputs = [x.clone().requires_grad_() for x in batch.inputs]
        with watch as layers:
            output = model(*inputs)
            results.append([output, *torch.autograd.grad(output.square().sum(), inputs)])
    assert all(map(torch.equal, *results)) and list(layers) == [""]
    assert_stats(layers[""], batch.expected(**options))


def test_each_packed_sequence_has_its_own_slopes():
    batch, slopes = Batch([5, 90, 12]), torch.rand(3, H)
    layers = measured(partial(flash_2, batch, slopes=slopes), *batch.inputs)
    assert_stats(layers["attn"], batch.expected(slopes=slopes))


def test_tokens_after_the_last_sequence_are_padding():
    batch = Batch([5, 9, 3])
    q, k, v = (F.pad(x, (0, 0, 0, 0, 0, 4), value=math.nan) for x in batch.inputs)
    assert_stats(measured(partial(flash_2, batch, causal=True), q, k, v)["attn"], batch.expected(causal=True))


@pytest.mark.parametrize("window", [(-1, -1), (-1, 0), (3, 0), (2, 2)])
def test_varlen_attn(window):
    batch = Batch([5, 30, 12], [9, 30, 20])
    grouped = {"enable_gqa": True} if "enable_gqa" in signature(varlen_attn).parameters else {}  # not in 2.11
    layers = measured(
        lambda *x: varlen_attn(*x, *batch.packing, window_size=window, **grouped), *batch.inputs
    )
    assert list(layers) == ["attn"]
    assert_stats(layers["attn"], batch.expected(window=window))


def read_kernel(operator, args, kwargs):
    backend = FusedKernels()
    return backend.read(backend.bind(operator, args, kwargs, Origins()))


def read(operator, *args, **kwargs):
    assert FusedKernels().matches(operator) and FusedKernels().matches(operator.default)
    return layer_stats(attention_totals(read_kernel(operator, args, kwargs)))


@pytest.mark.parametrize("lengths", ["fewer queries", "packed with other keys"])
@pytest.mark.parametrize(("kind", "size"), [(0, None), (1, None), (2, None), (1, 3), (2, 3)])
def test_cutlass(kind, size, lengths):
    batch = Batch(*LENGTHS[lengths])
    inputs = [x if x.ndim == 4 else x[None] for x in batch.inputs]
    stats = read(
        aten._efficient_attention_forward, *inputs, None, *batch.packing, 0.0, kind, window_size=size
    )
    assert_stats(
        stats, batch.expected(causal=kind > 0, top_left=kind == 1, window=(size - 1 if size else -1, -1))
    )


def test_the_back_ends_of_sdpa_align_as_they_do():
    batch, bias = Batch(7, 20), torch.randn(H, 7, 20)
    inputs, full = [x.transpose(1, 2) for x in batch.inputs], bias.expand(2, -1, -1, -1)
    assert_stats(
        read(aten._scaled_dot_product_flash_attention, *inputs, 0.0, True), batch.expected(causal=True)
    )
    for stats in (
        read(aten._scaled_dot_product_flash_attention_for_cpu, *inputs, 0.0, True, attn_mask=full, scale=0.2),
        read(aten._scaled_dot_product_efficient_attention, *inputs, full, True, 0.0, True, scale=0.2),
        read(aten._scaled_dot_product_cudnn_attention, *inputs, full, True, 0.0, True, scale=0.2),
        read(aten._scaled_dot_product_fused_attention_overrideable, *inputs, full, 0.0, True, scale=0.2),
    ):
        assert_stats(stats, batch.expected(causal=True, top_left=True, bias=bias, scale=0.2))


def test_the_one_back_end_that_runs_here_agrees_with_the_reference():
    q, k, v = torch.randn(3, 2, 20, H, D)
    output, _ = aten._scaled_dot_product_flash_attention_for_cpu(
        *(x.transpose(1, 2) for x in (q[:, :7], k, v)), 0.0, True
    )
    wanted = stand_ins.attention(q[:, :7], k, v, causal=True, top_left=True)
    torch.testing.assert_close(output.transpose(1, 2), wanted)


@pytest.mark.parametrize(
    "name",
    ["page_table", "k_new", "rotary_cos", "qv", "q_descale", "k_descale", "leftpad_k", "seqused_q",
     "seqused_k", "kv_batch_idx", "attention_chunk"],
)  # fmt: skip
def test_what_changes_the_logits_in_other_ways_is_declined(name):
    batch, value = Batch(6), 4 if name == "attention_chunk" else torch.zeros(2)
    with pytest.warns(match=f"cannot measure 'attn': its kernel is given {name}.*observe_attention"):
        layers = measured(partial(flash_3, batch, **{name: value}), *batch.inputs)
    assert list(layers) == ["attn"] and layers["attn"].entropy is None


def test_namesakes_and_other_overloads_are_not_misread():
    library = torch.library.Library("namesake", "DEF")
    library.define("fwd(Tensor x) -> Tensor")
    library.define("_flash_attn_forward(Tensor query, Tensor key, Tensor value) -> Tensor")
    assert not any(
        map(FusedKernels().matches, (torch.ops.namesake.fwd, torch.add, aten.add, flash_attn_func, print))
    )
    q = torch.randn(1, 4, 4, 8)
    with pytest.raises(Unmeasurable, match="does not say how it scales"):
        read_kernel(torch.ops.namesake._flash_attn_forward, (q, q, q), {})
    flash, descale = aten._scaled_dot_product_flash_attention, torch.ones(1, 4)
    with pytest.raises(Unmeasurable, match="q_descale"):
        read_kernel(flash.quantized, (q, q, q, descale, descale, descale), {})
    with pytest.raises(Unmeasurable, match="float8"):
        read_kernel(flash, (q.to(torch.float8_e4m3fn),) * 3 + (descale,) * 3, {})


def test_a_temperature_is_refused_only_where_it_applies():
    batch = Batch([5, 9])
    model = nn.ModuleDict(
        {"flash": Attention(partial(flash_2, batch)), "sdpa": Attention(F.scaled_dot_product_attention)}
    )
    with (
        stabilizer.attention_temperature(model, 2.0),
        pytest.raises(ValueError, match="No temperature can be set"),
    ):
        model.flash(*batch.inputs)
    with stabilizer.attention_temperature(model, {"sdpa": 2.0}):
        output = model.flash(*batch.inputs)
        model.sdpa(*torch.randn(3, 1, 2, 4, 8))
    assert torch.equal(output, model.flash(*batch.inputs))


@pytest.mark.parametrize("order", ["hk", "kh", "hd", "dh", "hs", "hkhk", "khkh"])
def test_a_handover_beside_the_kernel_is_the_same_layer(order):
    """h hands over, k is a kernel, d one that is declined, and s one in a submodule."""
    batch = Batch(6)
    inner = Attention(partial(flash_2, batch))
    steps = {
        "h": lambda q, k, v: stabilizer.observe_attention(q, k),
        "k": partial(flash_2, batch),
        "d": partial(flash_3, batch, seqused_k=torch.tensor([6, 6])),
        "s": inner,
    }
    model = Attention(lambda *inputs: [steps[step](*inputs) for step in order])
    model.inner = inner
    with stabilizer.measure(model) as layers:
        model(*batch.inputs)
    assert list(layers) == ["", "/2"][: len(order) // 2]
    assert_stats(layers[""], batch.expected())


def test_a_handover_that_would_hide_a_soft_cap_is_declined():
    batch = Batch(6)
    model = Attention(lambda q, k, v: (stabilizer.observe_attention(q, k), flash_2(batch, q, k, v, cap=2.0)))
    with pytest.warns(match="soft cap.*Remove that call"), stabilizer.measure(model) as layers:
        model(*batch.inputs)
    assert layers == {"": stabilizer.LayerStats()}


def test_a_handover_does_not_hide_another_attention_in_a_submodule():
    batch = Batch(6, 9)
    cross = Attention(partial(flash_2, batch))
    model = Attention(lambda q, k, v: (stabilizer.observe_attention(q, q), cross(q, k, v)))
    model.cross = cross
    with stabilizer.measure(model) as layers:
        model(*batch.inputs)
    assert list(layers) == ["", "cross"]


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_nothing(reentrant):
    batch = Batch([5, 9])
    model = Attention(partial(checkpoint, partial(flash_2, batch), use_reentrant=reentrant))
    with stabilizer.measure(model) as layers:
        model(*(x.clone().requires_grad_() for x in batch.inputs)).sum().backward()
    assert list(layers) == [""]
    assert_stats(layers[""], batch.expected())


def test_heads_and_the_moment_estimate_take_packed_sequences_one_by_one():
    batch = Batch([5, 40, 33])
    q = batch.inputs[0]
    parts = [x[None].transpose(1, 2) for x in stand_ins.sequences(q, batch.offsets[0])]
    packed = Attention(lambda q: flash_2(batch, q, q, q, causal=True))
    single = Attention(lambda q: F.scaled_dot_product_attention(q, q, q, is_causal=True))
    with stabilizer.heads.describe(packed, sequence=1) as found:
        packed(q)
    with stabilizer.heads.describe(single) as wanted:
        single(parts[1])
    assert found[""].labels == wanted[""].labels
    torch.testing.assert_close(found[""].maps, wanted[""].maps)
    estimate = stabilizer.temperature.moment_estimate
    assert estimate(packed, [q], reference=[q.abs()], run=packed) == pytest.approx(
        estimate(single, parts, reference=[x.abs() for x in parts], run=single), rel=1e-4
    )


# Through transformers


@pytest.fixture
def flash_installed(monkeypatch):
    utils = pytest.importorskip("transformers.modeling_flash_attention_utils")
    functions = flash_attn_func, flash_attn_varlen_func, None, utils._pad_input, utils._unpad_input
    monkeypatch.setattr(utils, "_lazy_imports", lambda *_, **__: functions)
    monkeypatch.setattr(utils, "_loaded_implementation", None)


def tiny(family):
    import transformers

    sizes = {
        "vocab_size": 50,
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 2,
        "head_dim": 8,
    }
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.5}
    if family == "gemma2":
        sizes |= {"sliding_window": 4, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 16}
    return transformers.AutoModel.from_config(
        transformers.AutoConfig.for_model(family, **sizes), attn_implementation="eager"
    )


@pytest.mark.parametrize("batching", ["dense", "left", "right", "packed"])
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_transformers_with_flash_attention_2_matches_its_eager_maps(family, batching, flash_installed):
    model = tiny(family)
    texts = [torch.randint(1, 50, (n,)) for n in ((12, 12) if batching == "dense" else (12, 3, 7))]
    with stabilizer.measure(model) as eager:
        outputs = [model(text[None], output_attentions=True) for text in texts]
    if batching == "packed":
        positions = torch.cat([torch.arange(len(text)) for text in texts])
        inputs = {"input_ids": torch.cat(texts)[None], "position_ids": positions[None]}
    else:
        ids = nn.utils.rnn.pad_sequence(texts, True, padding_side="left" if batching == "left" else "right")
        inputs = {
            "input_ids": ids,
            "attention_mask": ids > 0,
            "position_ids": ((ids > 0).cumsum(1) - 1).clamp(min=0),
        }
    model.config._attn_implementation = "flash_attention_2"  # the setter in the model asks for a GPU

    results = []
    for watch in (nullcontext(), stabilizer.measure(model)):
        with watch as layers:
            output = model(**inputs, use_cache=False).last_hidden_state
            results.append([output, *torch.autograd.grad(output.square().sum(), list(model.parameters()))])
    assert all(map(torch.equal, *results))
    assert list(layers) == ["layers.0.self_attn", "layers.1.self_attn"]
    for index, (name, stats) in enumerate(layers.items()):
        weights = [output.attentions[index][0].double() for output in outputs]
        entropy = torch.cat([torch.special.entr(x).sum(-1) for x in weights], -1).mean(-1)
        others = {field: getattr(eager[name], field).double() for field in ("max_logit", "q_similarity")}
        assert_stats(stats, {"entropy": entropy, **others})


def test_layers_are_ranked_alike_under_flash_attention(flash_installed):
    model, texts = tiny("llama"), torch.randint(50, (2, 12))
    wanted = stabilizer.compress.rank_layers(model, texts)
    model.config._attn_implementation = "flash_attention_2"
    torch.testing.assert_close(
        stabilizer.compress.rank_layers(model, texts).q_similarity, wanted.q_similarity, atol=1e-5, rtol=0
    )
