"""Tiny random models, each with an independent way to its own attention maps."""

import math
import sys
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.models import causal

B, T, E, H = 3, 8, 16, 2
RIGHT = torch.arange(T) < torch.tensor([8, 5, 3])[:, None]  # True at real tokens
LEFT = RIGHT.flip(1)
PACKED = torch.block_diag(causal(3), causal(5))


@dataclass
class Case:
    model: nn.Module
    run: Any  # () -> output tensor
    maps: Any  # () -> [(weights [B, H, T, S], real queries [B, T] or None)] in call order


def sharpen(model):
    """Fresh models attend almost uniformly, which would hide most mistakes."""
    for parameter in model.parameters():
        if parameter.ndim > 1:
            nn.init.normal_(parameter, std=0.3)
    return model


class Handwritten(nn.Module):
    def __init__(self, style):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(E, E) for _ in range(3))
        self.style, self.softmax, self.drop = style, nn.Softmax(dim=-1), nn.Dropout(0.2)
        self.sinks = nn.Parameter(torch.randn(H))

    def heads(self, x, memory):
        return (f(t).unflatten(-1, (H, -1)) for f, t in ((self.q, x), (self.k, memory), (self.v, memory)))

    def expected(self, x, memory, visible):
        q, k, _ = self.heads(x, memory)
        logits = (torch.einsum("bihd,bjhd->bhij", q, k) / math.sqrt(E // H)).masked_fill(~visible, -math.inf)
        if self.style == "sink":
            logits = torch.cat([logits, self.sinks.view(1, H, 1, 1).expand(B, H, T, 1)], -1)
        return logits.softmax(-1)

    def forward(self, x, memory, visible):
        q, k, v = self.heads(x, memory)
        scale, hidden, least = (E // H) ** -0.5, ~visible.expand(B, H, T, T), torch.finfo(q.dtype).min
        if self.style == "einsum":
            weights = (torch.einsum("bihd,bjhd->bhij", q, k) * scale).masked_fill(hidden, -1e9).softmax(-1)
            return torch.einsum("bhij,bjhd->bihd", self.drop(weights), v)
        if self.style == "einsum-keys-inside":
            scores = (torch.einsum("bihd,bjhd->ijbh", [q, k]) * scale).masked_fill(
                hidden.permute(2, 3, 0, 1), least
            )
            return torch.einsum("ijbh,bjhd->bihd", F.softmax(scores, dim=1), v)
        if self.style == "bmm-heads-first":
            q, k, v, hidden = (t.permute(2, 0, 1, 3).flatten(0, 1) for t in (q, k, v, hidden.transpose(1, 2)))
            return torch.bmm(self.softmax((torch.bmm(q, k.mT) * scale).masked_fill(hidden, least)), v)
        q, k, v = (t.transpose(1, 2) for t in (q, k, v))
        if self.style == "sdpa":
            return F.scaled_dot_product_attention(q, k, v, attn_mask=visible, dropout_p=0.2)
        if self.style == "sdpa-folded":
            return F.scaled_dot_product_attention(*(t.flatten(0, 1) for t in (q, k, v, ~hidden)))
        if self.style == "baddbmm":
            q, k, v, hidden = (t.flatten(0, 1) for t in (q, k, v, hidden))
            return torch.softmax(torch.baddbmm(hidden * -1e4, q, k.mT, alpha=scale), -1).bmm(v)
        scores = q @ k.transpose(-2, -1)
        if self.style == "in-place":
            scores *= scale
            scores[hidden] = least
            return self.softmax(scores.float()).to(v.dtype) @ v
        scores = scores * scale + hidden * least
        if self.style == "sink":
            scores = torch.cat([scores, self.sinks.view(1, H, 1, 1).expand(B, H, T, 1)], -1)
            return (scores - scores.max(-1, keepdim=True).values).softmax(-1)[..., :-1] @ v
        return torch.matmul(self.drop(F.softmax(scores, dim=-1)), v)


def handwritten(style, masking):
    model, x = sharpen(Handwritten(style)), torch.randn(B, T, E)
    visible, real = {
        "right": (RIGHT[:, None, None], RIGHT),
        "left-causal": (LEFT[:, None, None] & causal(T), LEFT),  # the padded rows are fully masked
        "packed": (PACKED, None),
        "cross": (RIGHT[:, None, None], None),  # square, yet a hidden key says nothing about a query
    }[masking]
    memory = torch.randn(B, T, E) if masking == "cross" else x
    return Case(
        model, lambda: model(x, memory, visible), lambda: [(model.expected(x, memory, visible), real)]
    )


def multihead(*, cross=False, need_weights=False, pattern=None, **options):
    model = sharpen(nn.MultiheadAttention(E, H, **options))
    x = torch.randn(B, T, E)
    memory = torch.randn(B, T, options.get("kdim", E)) if cross else x
    if not model.batch_first:
        x, memory = x.transpose(0, 1), memory.transpose(0, 1)
    call = partial(
        model, x, memory, memory, key_padding_mask=~RIGHT, attn_mask=pattern, average_attn_weights=False
    )
    return Case(
        model, lambda: call(need_weights=need_weights)[0], lambda: [(call()[1], None if cross else RIGHT)]
    )


def transformer(*, train, batch_first):
    model = sharpen(nn.Transformer(E, H, 2, 1, 32, dropout=0.0, batch_first=batch_first)).train(train)
    model.requires_grad_(train)  # a frozen model in eval mode takes PyTorch's fused fast path
    source, target = (x if batch_first else x.transpose(0, 1) for x in torch.randn(2, B, T, E))
    masks = {"src_key_padding_mask": ~RIGHT, "memory_key_padding_mask": ~RIGHT, "tgt_mask": ~causal(T)}

    def maps():
        found, original = [], nn.MultiheadAttention.forward

        def spy(self, *args, **kwargs):
            output, weights = original(
                self, *args, **kwargs | {"need_weights": True, "average_attn_weights": False}
            )
            found.append(weights)
            return output, None

        model.train()
        with mock.patch.object(nn.MultiheadAttention, "forward", spy):
            model(source, target, **masks)
        model.train(train)
        return list(zip(found, [RIGHT, RIGHT, None, None], strict=True))

    return Case(model, lambda: model(source, target, **masks), maps)


SIZES = {"hidden_size": E, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 32}
DECODER = SIZES | {"vocab_size": 50, "num_key_value_heads": 2, "head_dim": 8}
WHISPER = {
    f"{side}_{key}": n
    for side in ("encoder", "decoder")
    for key, n in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 32))
}
HUGGING_FACE = {
    "gpt2": {"n_embd": E, "n_layer": 2, "n_head": 2, "vocab_size": 50},
    "llama": DECODER,
    "mistral": DECODER | {"sliding_window": 3},
    "gemma2": DECODER | {"sliding_window": 3, "attn_logit_softcapping": None, "query_pre_attn_scalar": 8},
    "mixtral": DECODER | {"num_local_experts": 4},
    "bert": SIZES | {"vocab_size": 50},
    "t5": {"d_model": E, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2, "vocab_size": 50},
    "vit": SIZES | {"image_size": 8, "patch_size": 2},
    "whisper": WHISPER
    | {"d_model": E, "num_mel_bins": 4, "max_source_positions": 6, "vocab_size": 50, "pad_token_id": 0},
}


def hugging_face(kind, implementation, real=RIGHT, **changes):
    transformers = pytest.importorskip("transformers")

    def build(implementation):
        config = transformers.AutoConfig.for_model(kind, **HUGGING_FACE[kind] | changes)
        return transformers.AutoModel.from_config(config, attn_implementation=implementation).eval()

    twin = sharpen(build("eager"))
    try:
        model = build(implementation)
    except ValueError:
        pytest.skip(f"this transformers has no {implementation} attention for {kind}")
    model.load_state_dict(twin.state_dict())
    ids = torch.randint(50, (B, T))
    inputs, reals = {
        "vit": ({"pixel_values": torch.randn(B, 3, 8, 8)}, [None] * 2),
        "whisper": ({"input_features": torch.randn(B, 4, 12), "decoder_input_ids": ids}, [None] * 3),
        "t5": (
            {"input_ids": ids, "attention_mask": real.long(), "decoder_input_ids": ids},
            [real, None, None],
        ),
    }.get(kind, ({"input_ids": ids, "attention_mask": real.long()}, [real] * 2))

    def maps():
        output = twin(**inputs, output_attentions=True)
        groups = ("attentions", "encoder_attentions", "decoder_attentions", "cross_attentions")
        return list(zip([m for group in groups for m in output.get(group) or ()], reals, strict=True))

    return Case(model, lambda: model(**inputs).last_hidden_state, maps)


def import_timm():
    try:
        import torchvision  # noqa: F401
    except ImportError:
        # timm's models need nothing of torchvision but a few names to import.
        parts = "ops ops.misc models models.feature_extraction transforms transforms.functional datasets"
        stand_ins = {
            name: mock.MagicMock() for name in ["torchvision", *(f"torchvision.{p}" for p in parts.split())]
        }
        stand_ins["torchvision.ops.misc"].FrozenBatchNorm2d = type("FrozenBatchNorm2d", (nn.Module,), {})
        sys.modules.update(stand_ins)
        try:
            return pytest.importorskip("timm")
        finally:
            for name in stand_ins:
                del sys.modules[name]
    return pytest.importorskip("timm")


def timm_model(kind, fused):
    models = import_timm().models
    if kind == "vit":
        model = models.VisionTransformer(img_size=16, patch_size=4, embed_dim=E, depth=2, num_heads=H)
    else:
        model = models.SwinTransformer(16, 2, embed_dim=E, depths=(2,), num_heads=(H,), window_size=4)
    layers, images = (
        [m for m in sharpen(model).modules() if hasattr(m, "fused_attn")],
        torch.randn(B, 3, 16, 16),
    )

    def run(fused):
        for layer in layers:
            layer.fused_attn = fused
        return model(images)

    def maps():
        found = []
        hooks = [
            m.attn_drop.register_forward_pre_hook(lambda _, args: found.append((args[0], None)))
            for m in layers
        ]
        run(False)
        for hook in hooks:
            hook.remove()
        return found

    return Case(model, partial(run, fused), maps)


STYLES = ["sdpa", "sdpa-folded", "matmul", "in-place", "einsum", "einsum-keys-inside"]
STYLES += ["baddbmm", "bmm-heads-first"]
ZOO = {
    **{
        f"{s}/{m}": partial(handwritten, s, m)
        for s in STYLES
        for m in ("right", "left-causal", "packed", "cross")
    },
    "sink/right": partial(handwritten, "sink", "right"),
    "mha/sequence-first": multihead,
    "mha/batch-first-weights": partial(multihead, batch_first=True, need_weights=True),
    "mha/causal": partial(multihead, pattern=~causal(T)),
    "mha/mask-per-head": partial(multihead, pattern=~torch.stack([causal(T), causal(T).T | causal(T)] * B)),
    "mha/cross": partial(multihead, cross=True, batch_first=True),
    "mha/separate-projections": partial(multihead, cross=True, kdim=6, vdim=6),
    "mha/extra-keys": partial(multihead, add_bias_kv=True, add_zero_attn=True),
    "transformer/train": partial(transformer, train=True, batch_first=False),
    "transformer/fast-path": partial(transformer, train=False, batch_first=True),
    **{
        f"{kind}/{how}": partial(hugging_face, kind, how)
        for kind in HUGGING_FACE
        for how in ("sdpa", "eager")
    },
    **{f"llama/{how}-left": partial(hugging_face, "llama", how, LEFT) for how in ("sdpa", "eager")},
    "llama/sdpa-unpadded": partial(hugging_face, "llama", "sdpa", torch.ones_like(LEFT)),
    "gemma2/eager-softcap": partial(hugging_face, "gemma2", "eager", attn_logit_softcapping=2.0),
    **{
        f"timm-{k}/{'sdpa' if f else 'eager'}": partial(timm_model, k, f)
        for k in ("vit", "swin")
        for f in (True, False)
    },
}
