"""CPU operators with the names and schemas of the GPU kernels, and attention by its definition.

Nothing here uses the library. ``maps`` treats one sequence at a time, and is both what the operators compute
and, in float64, what the statistics are checked against.
"""

import math
from functools import partial
from itertools import pairwise

import torch

_QKV = "Tensor q, Tensor k, Tensor v"
_WINDOW = "SymInt window_size_left=-1, SymInt window_size_right=-1"
_FLASH_2 = (
    f"float dropout_p, float softmax_scale, bool causal, {_WINDOW}, float softcap=0., "
    "Tensor? alibi_slopes=None, bool return_softmax=False"
)
_OPTIONAL = (
    "k_new v_new qv out_ cu_seqlens_q cu_seqlens_k cu_seqlens_k_new seqused_q seqused_k max_seqlen_q "
    "max_seqlen_k page_table kv_batch_idx leftpad_k rotary_cos rotary_sin seqlens_rotary q_descale "
    "k_descale v_descale"
)
_FLASH_3 = ", ".join(f"{'SymInt' if 'max' in n else 'Tensor'}? {n}=None" for n in _OPTIONAL.split()) + (
    f", float? softmax_scale=None, bool causal=False, {_WINDOW}, SymInt attention_chunk=0, "
    "float softcap=0., bool rotary_interleaved=True, Tensor? scheduler_metadata=None, "
    "SymInt num_splits=1, bool? pack_gqa=None, SymInt sm_margin=0"
)
SCHEMAS = {
    "flash_attn::_flash_attn_forward": f"{_QKV}, {_FLASH_2}",
    "flash_attn::_flash_attn_varlen_forward": f"{_QKV}, Tensor cu_seqlens_q, Tensor cu_seqlens_k, "
    f"SymInt max_seqlen_q, SymInt max_seqlen_k, {_FLASH_2}, Tensor? block_table=None, "
    "Tensor? leftpad_k=None, Tensor? seqused_k=None, bool zero_tensors=False",
    "flash_attn_3::_flash_attn_forward": f"{_QKV}, {_FLASH_3}",
    "_vllm_flash_attn3_1a2b3c::fwd": f"{_QKV}, {_FLASH_3.replace(' causal', ' is_causal')}, "
    "Tensor? s_aux=None, int cp_world_size=1, int cp_rank=0",
    "xformers_flash::flash_fwd": "Tensor query, Tensor key, Tensor value, Tensor? cu_seqlens_q, "
    "Tensor? cu_seqlens_k, Tensor? seqused_k, int max_seqlen_q, int max_seqlen_k, float p, "
    "float softmax_scale, bool is_causal, int window_left, int window_right, bool return_softmax, "
    "Tensor? block_tables",
}


def maps(
    q,
    k,
    *,
    scale=None,
    causal=False,
    window=(-1, -1),
    cap=0,
    slopes=None,
    sinks=None,
    bias=None,
    top_left=False,
):
    """The logits [H, T, S] of one sequence's q [T, H, D] and k: -inf where hidden, and any sink last."""
    heads, queries, keys = q.shape[1], len(q), len(k)
    logits = torch.einsum("thd,shd->hts", q, k.repeat_interleave(heads // k.shape[1], 1))
    logits = logits * (scale or q.shape[2] ** -0.5)
    if cap:
        logits = cap * torch.tanh(logits / cap)
    ahead = torch.arange(keys) - torch.arange(queries)[:, None] - (0 if top_left else keys - queries)
    if slopes is not None:
        logits = logits - slopes.view(-1, 1, 1) * ahead.abs()
    if bias is not None:
        logits = logits + bias
    left, right = (math.inf if side < 0 else side for side in window)
    logits = logits.masked_fill((ahead < -left) | (ahead > (0 if causal else right)), -math.inf)
    return logits if sinks is None else torch.cat([logits, sinks.view(-1, 1, 1).expand(-1, queries, 1)], -1)


def sequences(tensor, offsets=None):
    return list(tensor) if offsets is None else [tensor[a:b] for a, b in pairwise(offsets.tolist())]


def attention(q, k, v, offsets_q=None, offsets_k=None, *, slopes=None, **options):
    outputs = []
    for n, (a, b, c) in enumerate(
        zip(sequences(q, offsets_q), *(sequences(x, offsets_k) for x in (k, v)), strict=True)
    ):
        logits = maps(a, b, slopes=slopes if slopes is None or slopes.ndim == 1 else slopes[n], **options)
        weights = logits.clamp(min=-1e30).softmax(-1) * (logits > -math.inf)
        values = c.repeat_interleave(a.shape[1] // c.shape[1], 1)
        outputs.append(torch.einsum("hts,shd->thd", weights[..., : len(b)].to(c.dtype), values))
    return torch.stack(outputs) if offsets_q is None else torch.cat(outputs)


def expected(queries, logits, *, sink=False):
    """Each statistic [H], from each sequence's q [T, H, D] and logits. Padding sees no key but the sink."""
    rows, similarities = [], []
    for q, x in zip(queries, logits, strict=True):
        real = (x[..., : x.shape[2] - sink] > -math.inf).any(2).all(0)
        q, x = q[real].double(), x[:, real].double()
        if len(q):
            keys = (x > -math.inf).sum(-1).double()
            rows.append(torch.stack([torch.special.entr(x.softmax(-1)).sum(-1), keys.log(), x.amax(-1)]))
        if len(q) > 1:
            cosines = torch.cosine_similarity(q[:, None], q[None], dim=-1)
            similarities.append(cosines[~torch.eye(len(q), dtype=torch.bool)].mean(0))
    entropy, log_keys, peak = torch.cat(rows, -1)
    return {
        "entropy": entropy.mean(-1),
        "normalized_entropy": entropy.sum(-1) / log_keys.sum(-1),
        "max_logit": peak.amax(-1),
        "q_similarity": torch.stack(similarities).mean(0),
    }


def assert_stats(stats, wanted):
    for name, value in wanted.items():
        torch.testing.assert_close(getattr(stats, name).double(), value.detach(), atol=2e-5, rtol=2e-5)


def _compute(schema, *args, **kwargs):
    given = {a.name: a.default_value for a in schema.arguments}
    given |= dict(zip(given, args, strict=False)) | kwargs

    def get(*names, default=None):
        return next((given[name] for name in names if given.get(name) is not None), default)

    return attention(
        *args[:3],
        get("cu_seqlens_q", "cum_seq_q"),
        get("cu_seqlens_k", "cum_seq_k"),
        scale=get("softmax_scale", "scale"),
        causal=get("causal", "is_causal"),
        window=[get(f"window_size_{side}", f"window_{side}", default=-1) for side in ("left", "right")],
        cap=get("softcap"),
        slopes=get("alibi_slopes"),
        sinks=get("s_aux"),
    )


def _define(name, parameters):
    schema = torch._C.parse_schema(f"{name}({parameters}) -> Tensor")
    torch.library.define(name, f"({parameters}) -> Tensor")
    torch.library.impl(name, "cpu", partial(_compute, schema))
    torch.library.register_fake(name, lambda q, *_, **__: q.new_empty(q.shape))


for _name, _parameters in SCHEMAS.items():
    _define(_name, _parameters)

# torch's own GPU operators get a CPU kernel, so that the real varlen_attn runs.
_aten = torch.library.Library("aten", "IMPL")
_flash_schema = torch.ops.aten._flash_attention_forward.default._schema
_aten.impl(
    "_flash_attention_forward",
    lambda *a, **k: (_compute(_flash_schema, *a, **k), *(torch.empty(0) for _ in range(4))),
    "CPU",
)


class Kernel(torch.autograd.Function):
    """Calls an operator as its own package does. Backward knows only the arguments that forward was given."""

    @staticmethod
    def forward(ctx, operator, q, k, v, args, kwargs):
        ctx.save_for_backward(q, k, v)
        ctx.call = getattr(operator, "default", operator)._schema, args, kwargs
        return operator(q, k, v, *args, **kwargs)

    @staticmethod
    def backward(ctx, gradient):
        schema, args, kwargs = ctx.call
        inputs = [x.detach().requires_grad_() for x in ctx.saved_tensors]
        with torch.enable_grad():
            output = _compute(schema, *inputs, *args, **kwargs)
        return None, *torch.autograd.grad(output, inputs, gradient), None, None


def run(operator, q, k, v, *args, **kwargs):
    return Kernel.apply(operator, q, k, v, args, kwargs)


def flash_attn_func(
    q,
    k,
    v,
    dropout_p=0.0,
    softmax_scale=None,
    causal=False,
    window_size=(-1, -1),
    softcap=0.0,
    alibi_slopes=None,
):
    options = (dropout_p, softmax_scale or q.shape[-1] ** -0.5, causal, *window_size, softcap, alibi_slopes)
    return run(torch.ops.flash_attn._flash_attn_forward, q, k, v, *options, return_softmax=False)


def flash_attn_varlen_func(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k,
    dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None,
):  # fmt: skip
    packing = (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    options = (dropout_p, softmax_scale or q.shape[-1] ** -0.5, causal, *window_size, softcap, alibi_slopes)
    return run(torch.ops.flash_attn._flash_attn_varlen_forward, q, k, v, *packing, *options)
