"""For docs/results/reparam.md: `python -m tests.reparam.starts {new,trained,pretrained}`.

It counts how often ``gamma=`` takes a new model for a trained one, and the other way round.
"""

import copy
import logging
import math
import sys
from functools import partial

import torch
from torch import nn

from stabilizer import sigma_reparam
from stabilizer.recipes import setups
from stabilizer.reparam import sign_of_training
from tests.capture import zoo
from tests.reparam.tiny import GPT, bare, loss_of, text, train


def scaled_by_rows(weight):
    nn.init.normal_(weight).mul_(torch.logspace(-2, 0, len(weight))[:, None])


INITIALISERS = {
    "default": lambda weight: nn.init.kaiming_uniform_(weight, math.sqrt(5)),
    "normal": partial(nn.init.normal_, std=0.02),
    "truncated": partial(nn.init.trunc_normal_, std=0.02, a=-0.04, b=0.04),
    "Xavier": nn.init.xavier_uniform_,
    "Kaiming": nn.init.kaiming_normal_,
    "orthogonal": nn.init.orthogonal_,
    "sparse": partial(nn.init.sparse_, sparsity=0.9),
    "zeros": nn.init.zeros_,
    "identity": nn.init.eye_,
    "scaled by rows": scaled_by_rows,
}
TRANSFORMERS = ["gpt2", "llama", "mistral", "gemma2", "qwen3", "olmo2", "phi3", "gpt_neox", "opt", "mixtral"]
TRANSFORMERS += ["bert", "roberta", "modernbert", "deberta-v2", "vit", "dinov2", "mamba", "t5", "whisper"]
TIMM = ["vit_tiny_patch16_224", "deit3_small_patch16_224", "swin_tiny_patch4_window7_224", "convnext_atto"]
TIMM += ["resnet18", "efficientnet_b0", "mixer_s32_224", "eva02_tiny_patch14_224", "maxvit_pico_rw_256"]
PRETRAINED = ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", "google-t5/t5-small"]
PRETRAINED += ["distilbert/distilbert-base-uncased", "sentence-transformers/all-MiniLM-L6-v2"]
PRETRAINED += ["facebook/dinov2-small", "openai/whisper-tiny"]


@torch.no_grad()
def initialised(kind, width, dtype=torch.float32):
    model = GPT(width, 1)
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            INITIALISERS[kind](layer.weight)
    return model.to(dtype)


def hugging_face(kind):
    import transformers

    sizes = {"hidden_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 4}
    sizes |= {"intermediate_size": 512, "vocab_size": 512, "pad_token_id": 0}
    if kind in ("t5", "whisper"):
        sizes = zoo.HUGGING_FACE[kind] | {"d_model": 256}
    return transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **sizes))


def new():
    recipes = [setups.gpt(), setups.post_norm_gpt(), setups.sweep_gpt(), setups.vit(), setups.vit(large=True)]
    families = {
        "recipes": (20, {i: partial(one.model, one.architecture) for i, one in enumerate(recipes)}),
        "initialisers": (
            10,
            {
                (kind, width, dtype): partial(initialised, kind, width, dtype)
                for kind in INITIALISERS
                for width in (16, 64, 256)
                for dtype in (torch.float32, torch.bfloat16)
            },
        ),
        "nn.Transformer": (
            20,
            {n: partial(nn.Transformer, n, 4, 2, 2, 4 * n, batch_first=True) for n in (32, 256)},
        ),
        "zoo": (
            1,
            {name: lambda case=case: case().model for name, case in zoo.ZOO.items() if "/sdpa" not in name},
        ),
        "transformers": (3, {kind: partial(hugging_face, kind) for kind in TRANSFORMERS}),
        "timm": (2, {name: partial(zoo.import_timm().create_model, name) for name in TIMM}),
    }
    for family, (seeds, builders) in families.items():
        wrong = []
        for name, build in builders.items():
            for seed in range(seeds):
                torch.manual_seed(seed)
                if sign := sign_of_training(build(), []):
                    wrong.append(f"\n  {name}, seed {seed}: {sign}")
        print(f"{family}: {len(wrong)} of {seeds * len(builders)} taken for trained", *wrong, flush=True)


def trained():
    """Of three seeds, how many are seen to be trained. For the others, the losses around the call."""
    held_out = text(-1, 64)
    optimizers = {
        "AdamW 1e-3": lambda model: torch.optim.AdamW(model.parameters(), 1e-3),
        "AdamW 1e-4": lambda model: torch.optim.AdamW(model.parameters(), 1e-4),
        "SGD 0.1": lambda model: torch.optim.SGD(model.parameters(), 0.1),
        "Muon 1e-3": lambda model: torch.optim.Muon([p for p in model.parameters() if p.ndim == 2], 1e-3),
    }
    builders = {
        "whole": partial(initialised, "normal", 64),
        "bare, uniform": lambda: bare(initialised("default", 64)),
    }
    for kind, build in builders.items():
        for name, build_optimizer in optimizers.items():
            missed = []
            for seed in range(3):
                torch.manual_seed(seed)
                model, step = build(), 0
                optimizer, first = build_optimizer(model), loss_of(model, held_out).item()
                last = copy.deepcopy(model)
                while step < 300 and not sign_of_training(model, []):
                    last = copy.deepcopy(model)
                    train(model, optimizer, [step], rows=8)
                    step += 1
                before = loss_of(last, held_out).item()
                after = loss_of(sigma_reparam(last, gamma=1.0), held_out).item()
                missed.append(f"step {step} (loss {first:.2f} new, {before:.2f} unseen, {after:.2f} reset)")
            print(f"{kind}, {name}: seen from", *missed, flush=True)


def pretrained():
    import transformers

    models = {name: partial(transformers.AutoModel.from_pretrained, name) for name in PRETRAINED}
    models["timm/resnet18"] = partial(zoo.import_timm().create_model, "resnet18.a1_in1k", pretrained=True)
    for name, load in models.items():
        print(f"{name}: {sign_of_training(load(), [])}", flush=True)


if __name__ == "__main__":
    logging.getLogger("stabilizer.reparam").setLevel(logging.WARNING)
    {"new": new, "trained": trained, "pretrained": pretrained}[sys.argv[1]]()
